"""Numba's type inference with weak numbers. It leaves plain types, and explicit conversions."""

import contextlib
import functools
import operator
from collections import defaultdict
from typing import Any

from numba import types

from nkcore._compiler.frontend import numpy_rules, weak
from nkcore._compiler.frontend.definitions import assignments, callee_type, operation, variables_in
from nkcore._compiler.frontend.spelling import Speller
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.weak import is_weak, plain, weakened
from nkcore._compiler.references import is_library

_NUMBERS = (types.Number, types.Boolean)
_EXTENTS = ("shape", "strides", "size", "ndim", "itemsize", "nbytes")
_REARRANGING = ("getiter", "iternext", enumerate, zip, operator.getitem, operator.add)


def has_weak_numbers(function: Any) -> bool:
    """Not a library's helper, which was written for Numba's rules."""
    translator = translator_of(function)
    is_asked = translator is not None and translator.options.promotion == "numpy"
    return is_asked and not is_library(function.__module__)


def _takes_weak(function: Any) -> bool:
    """A helper is compiled for the numbers that it is given, unless it declares their types."""
    if isinstance(function, types.Dispatcher):
        return has_weak_numbers(function.dispatcher.py_func) and function.dispatcher._can_compile
    return is_overload(function)


def is_overload(function: Any) -> bool:
    """Whether this is the type of one of the program's own."""
    templates = getattr(function, "templates", ())
    return bool(templates) and all(hasattr(each, "is_a_copy") for each in templates)


def _key(function: Any) -> Any:
    return function.typing_key if isinstance(function, types.Function) else function


class _WeakContext:
    """What one function's inference has in place of the target's typing context."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.theirs, name)
        if not name.startswith(("resolve_", "can_convert")):
            return found
        return lambda *args, **named: found(*map(plain, args), **_plain_values(named))

    def resolve_value_type(self, value: Any) -> Any:
        return numpy_rules.of_value(self.theirs.resolve_value_type(value), value)

    def resolve_value_type_prefer_literal(self, value: Any) -> Any:
        return types.maybe_literal(value) or self.resolve_value_type(value)

    def resolve_static_getitem(self, value: Any, index: Any) -> Any:
        return self.theirs.resolve_static_getitem(value, index)

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        found = self.theirs.resolve_getattr(plain(owner), name)
        if isinstance(owner, types.Module):
            return numpy_rules.of_value(found, getattr(owner.pymod, name, None))
        if isinstance(owner, types.BaseNamedTuple) and name in owner.fields:
            return owner[owner.fields.index(name)]
        is_extent = isinstance(owner, types.Array) and name in _EXTENTS
        is_index = "Dim3" in type(owner).__name__ or isinstance(owner, types.RangeType)
        return weakened(found) if is_extent or is_index or is_weak(owner) else found

    def resolve_function_type(self, function: Any, kinds: Any, named: Any) -> Any:
        resolve, key = self.theirs.resolve_function_type, _key(function)
        if _takes_weak(function):
            return resolve(function, kinds, named)
        if plan := None if named else self.plan(function, kinds):
            found = resolve(function, tuple(plan.computed), {})
            return found and found.replace(return_type=plan.result or found.return_type)
        found = resolve(function, tuple(map(plain, kinds)), _plain_values(named))
        if found is None:
            return None
        result = found.return_type
        if isinstance(function, types.NamedTupleClass):  # It would make a literal a typed int64.
            by_name = {name: _not_literal(kind) for name, kind in dict(named).items()}
            result = resolve(function, tuple(map(_not_literal, kinds)), by_name).return_type
        elif key in _REARRANGING and not isinstance(kinds[0], (*_NUMBERS, types.Array)):
            with contextlib.suppress(Exception):  # Only the plain tuple may be uniform.
                result = resolve(function, kinds, named).return_type
        if key == "iternext":
            result = types.Pair(numpy_rules.of_item(kinds[0], result.first_type), types.boolean)
        elif isinstance(function, types.Function) and numpy_rules.gives_weak(key, kinds):
            result = weakened(result)
        return found.replace(return_type=result)

    def plan(self, function: Any, kinds: Any) -> numpy_rules.Conversions | None:
        if _key(function) is operator.contains:
            return numpy_rules.plan_search(*kinds)
        if _key(function) in numpy_rules.COMPARISONS and isinstance(kinds[0], types.BaseTuple):
            return numpy_rules.plan_tuple_comparison(*kinds)
        is_numeric = kinds and all(isinstance(kind, _NUMBERS) for kind in kinds)
        if is_numeric and isinstance(function, types.Function) and not _takes_weak(function):
            return numpy_rules.plan(function.typing_key, kinds)
        return None

    def unify_pairs(self, first: Any, second: Any) -> Any:
        if first == second:
            return first
        found = self.theirs.unify_pairs(plain(first), plain(second))
        if isinstance(first, _NUMBERS) and isinstance(second, _NUMBERS):
            if is_weak(first) != is_weak(second):
                return numpy_rules.join(first, second)
            return weakened(found) if is_weak(first) else found
        if weak.are_alike(first, second):  # Of named ones, Numba unifies only those that are equal.
            items = list(map(self.unify_pairs, first, second))
            return None if None in items else weak.like(first if found is None else found, items)
        return found

    def unify_types(self, *kinds: Any) -> Any:
        ordered = sorted(kinds, key=lambda kind: (getattr(kind, "bitwidth", 0), str(kind)))
        return functools.reduce(lambda a, b: a and self.unify_pairs(a, b), ordered)


def _not_literal(kind: Any) -> Any:
    return weak.mapped(
        kind, lambda n: weakened(n.literal_type) if isinstance(n, types.Literal) else n
    )


def _plain_values(named: Any) -> dict[str, Any]:
    return {name: plain(kind) for name, kind in dict(named).items()}


class WeakTyping:
    """Mixed into a target's `TypeInferer`."""

    context: Any
    func_ir: Any
    typevars: Any

    def __init__(self, context: Any, *rest: Any) -> None:
        self._base.__init__(_WeakContext(getattr(context, "theirs", context)), *rest)
        self._settled: set[str] = set()

    @property
    def _base(self) -> Any:
        return super()

    def add_type(self, var: str, *rest: Any, **named: Any) -> None:
        before = self.typevars[var].type
        self._base.add_type(var, *rest, **named)
        self._review(var, before)

    def copy_type(self, src_var: str, dest_var: str, loc: Any) -> None:
        before = self.typevars[dest_var].type
        self._base.copy_type(src_var, dest_var, loc)
        self._review(dest_var, before)

    def _review(self, name: str, before: Any) -> None:
        """Once `s = 0.0` has met a float32, forget what was inferred from its being a float64."""
        if weak.count(self.typevars[name].type) >= weak.count(before):
            return
        self._settled.add(name)
        for other in self._made_from(name):
            # Those that feed each other keep what they have settled on, so that this ends.
            if other in self._settled and name in self._made_from(other):
                continue
            self._settled.discard(other)
            if other != name and not self.typevars[other].locked:
                self.typevars[other].type = None

    @functools.cached_property
    def _users(self) -> dict[str, list[str]]:
        users = defaultdict(list)
        for _, statement in assignments(self.func_ir):
            for variable in variables_in(statement):
                users[variable.name].append(statement.target.name)
        return users

    def _made_from(self, name: str) -> set[str]:
        found, pending = set[str](), [name]
        while pending:
            new = set(self._users[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def unify(self, raise_errors: bool = True) -> tuple[Any, Any, Any]:
        typemap, result, calls = self._base.unify(raise_errors)
        if raise_errors:  # Otherwise this is a trial, and the code will be typed again.
            Speller(self.context, self.func_ir, typemap, calls).run()
        returned = {
            block.terminator.value.name
            for block in self.func_ir.blocks.values()
            if operation(block.terminator) == "Return"
        }
        for name, kind in list(typemap.items()):
            if name not in returned and not name.startswith("arg."):
                dict.__setitem__(typemap, name, plain(kind))
        for node, signature in list(calls.items()):
            callee = callee_type(node, typemap)
            if signature and not (_takes_weak(callee) or isinstance(callee, types.RecursiveCall)):
                erased = signature.replace(return_type=plain(signature.return_type))
                dict.__setitem__(calls, node, erased)
        return typemap, result, calls
