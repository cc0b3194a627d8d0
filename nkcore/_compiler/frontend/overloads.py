"""Has a compilation use its own copies of a program's overloads, in the order that a GPU would.

Numba's own would keep the code and globals of their first use, be chosen by another target's
rules, and not know the CPU device's `cuda`.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from numba import types

from nkcore._compiler import extensions
from nkcore._compiler.extensions import Extension
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.translate import Translator, without_star
from nkcore._compiler.frontend.weak import plain

_FOR_A_GPU = ("cuda", "gpu", "generic")


@contextlib.contextmanager
def copied(
    translator: Translator, context: Any, templates: ModuleType, is_builtin: bool
) -> Iterator[None]:
    """`context` is the target's, and `templates` its module of them. A built-in gets none."""
    typing = context.typing_context
    typing.refresh()
    copies = _Copies(translator, context, templates, is_builtin)
    lowering = type(context).get_getattr

    def get_getattr(self: Any, kind: Any, name: str) -> Any:
        return copies.lowering_of(kind, name) or lowering(self, kind, name)

    with (
        patched(typing, _lookup_global=copies.function, _get_attribute_templates=copies.attributes),
        patched(typing, install_registry=copies.install),
        patched(type(context), get_getattr=get_getattr),
    ):
        yield


def _target_of(extension: Extension) -> str:
    return str(extension.template.metadata.get("target", "generic"))


class _Copies:
    def __init__(
        self, translator: Translator, context: Any, templates: ModuleType, is_builtin: bool
    ) -> None:
        self._translator, self._templates = translator, templates
        self.typing = typing = context.typing_context
        self._lookup, self._attributes_of = typing._lookup_global, typing._get_attribute_templates
        self._install = typing.install_registry
        self._made: dict[tuple[Any, ...], Any] = {}
        overloads = [each for each in extensions.registered() if each.template]
        self._originals = {each.template for each in overloads}
        self._functions: dict[int, list[Extension]] = defaultdict(list)
        self._attributes: list[_Attribute] = []
        usable = () if is_builtin else (*_FOR_A_GPU, translator.target)
        for target in dict.fromkeys(usable):
            group = [each for each in overloads if _target_of(each) == target]
            for each in group:
                self._functions[id(translator.stand_in(each.subject))].append(each)
            # As in Numba, an attribute that is defined again is replaced, and a function is not.
            attributes = [each for each in group[::-1] if hasattr(each.template, "_attr")]
            self._attributes += [_Attribute(self, each, translator.target) for each in attributes]

    def install(self, *args: Any, **keywords: Any) -> None:
        """Numba adds to what it looks up here, and must not add to a copy."""
        with patched(self.typing, _lookup_global=self._lookup):
            self._install(*args, **keywords)

    def function(self, value: Any, attribute: str | None = None) -> Any:
        known = self._lookup(value)
        if known is not None and type(known) is not types.Function:
            return known
        others = [each for each in getattr(known, "templates", ()) if each not in self._originals]
        key = value if known is None else known.typing_key
        ours = [self._copy(each, key, attribute) for each in self._functions.get(id(value), ())]
        if not ours and len(others) in (0, len(getattr(known, "templates", ()))):
            return known
        joined = types.Function([*others, *ours])
        return self._made.setdefault((joined,), joined)  # It remembers what typing chose.

    def _copy(self, extension: Extension, key: Any, attribute: str | None) -> Any:
        original, translator = extension.template, self._translator
        if made := self._made.get((original, attribute)):
            return made

        @without_star
        @functools.wraps(extension.code)
        def typer(*kinds: Any, **named: Any) -> Any:
            kinds = tuple(map(plain, kinds))
            named = {name: translator.as_on_gpu(plain(kind)) for name, kind in named.items()}
            found = extension.code(*map(translator.as_on_gpu, kinds), **named)
            if found is not None:
                translator.overloaded.update((attribute or extension.name, k) for k in kinds)
            if isinstance(found, tuple):
                return found[0], translator.kernel(found[1])
            return translator.kernel(found) if isinstance(found, FunctionType) else found

        options = {**original._jit_options, "inline": "never"}
        inline = "never" if attribute or options.get("locals") else original._inline._inline
        made = self._made[original, attribute] = self._templates.make_overload_template(
            key, typer, {}, original._strict, inline, original.prefer_literal
        )
        made.is_a_copy = True
        is_preferred = _target_of(extension) == "cuda"
        made.metadata = {"target": translator.target if is_preferred else "generic"}
        made._get_jit_decorator = lambda _: lambda: lambda body: translator.helper(body, options)
        return made

    def attributes(self, kind: Any) -> list[Any]:
        others = [each for each in self._attributes_of(kind) if type(each) not in self._originals]
        return [each for each in self._attributes if each.is_for(kind)] + others

    def method(self, function: Any, owner: Any, name: str) -> Any:
        def generic(_: Any, kinds: Any, named: Any) -> Any:
            return function.get_call_type(self.typing, (owner, *kinds), named).as_method()

        body = {"key": (function, name), "generic": generic}
        template = type("Method", (self._templates.AbstractTemplate,), body)
        bound = types.BoundFunction(template, owner)
        bound.get_impl_key = function.get_impl_key
        return self._made.setdefault((function, owner), bound)

    def lowering_of(self, kind: Any, name: str) -> Any:
        if not any(each.name == name and each.is_for(kind) for each in self._attributes):
            return None
        chosen = (self.typing.find_matching_getattr_template(kind, name) or {}).get("template")
        return chosen.lower if isinstance(chosen, _Attribute) else None


class _Attribute:
    """Stands for the template of an `@overload_method` or an `@overload_attribute`."""

    def __init__(self, copies: _Copies, extension: Extension, target: str) -> None:
        self._copies, self._extension = copies, extension
        self.name, self.is_method = extension.subject, extension.template.is_method
        self.metadata = {"target": target}  # So it comes before one of Numba's own.

    def is_for(self, kind: Any) -> bool:
        key = self._extension.template.key
        return isinstance(kind, key) if isinstance(key, type) else bool(kind == key)

    @functools.cached_property
    def _function(self) -> Any:
        return self._copies.function(self._extension.code, self.name)

    def resolve(self, kind: Any, name: str) -> Any:
        if name != self.name:
            return None
        if self.is_method:
            return self._copies.method(self._function, kind, name)
        return self._function.get_call_type(self._copies.typing, (kind,), {}).return_type

    def lower(self, context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
        signature = self._function.get_call_type(self._copies.typing, (kind,), {})
        return context.get_function(self._function, signature)(builder, (value,))
