"""The choices that passed, as launches, and the generated code that takes a call straight there."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from nkcore._backends import GEOMETRY
from nkcore._base import LatchError
from nkcore._exchange.libraries import is_tensor
from nkcore._kernel import launch, launcher, packing
from nkcore._kernel.arguments import types_of
from nkcore._kernel.core import Kernel, kernel_state
from nkcore._kernel.launch import Launch
from nkcore._kernel.variant import Variant
from nkcore._tuning.space import ByName, Call, Choice, leaves, nearest_power
from nkcore._tuning.trials import tune_first

_SHAPES_KEPT = 1024
_NO_STREAM = object()
_UNFIT = (*launcher.UNFIT, LookupError, TypeError)
_ONE_THREAD = GEOMETRY.pack(1, 1, 1, 1, 1, 1, 0)

# Like a launcher, it returns true, having done nothing, if the arguments are not for it.
Attempt = Callable[[tuple[Any, ...], Any], bool]
_Key = tuple[Any, ...]  # the exponents of the integers that are sizes, and the arrays' shapes


@dataclasses.dataclass(eq=False)
class Winner:
    """A runner-up is one too, for the sizes that `where` denies to the faster ones."""

    choice: Choice
    name: str
    seconds: float
    kernel: Kernel | None = None
    variant: Variant | None = None
    launchers: dict[object, launcher.Launcher | None] = dataclasses.field(default_factory=dict)

    def load(self, call: Call, geometry: bytes = _ONE_THREAD) -> tuple[Kernel, Variant]:
        if self.kernel is None:
            self.kernel = call.space.kernel_with(**call.space.options(self.choice))
        if self.variant is None:
            arguments = kernel_state(self.kernel).read(call.all_args(self.choice), call.stream)
            try:
                self.variant = kernel_state(self.kernel).variant(
                    call.stream.context, arguments, geometry
                )
            except LatchError:
                raise LatchError(tune_first(call, "while a latch is held")) from None
        return self.kernel, self.variant

    def launch_for(self, call: Call, stream: Any) -> Launch | None:
        """`None` if it cannot take these exact arguments."""
        if not call.allows(self.choice) or isinstance(sizes := call.sizes(self.choice), str):
            return None
        geometry, threads, shared = sizes
        kernel, variant = self.load(call, geometry)
        fits = threads <= variant.max_threads and shared <= variant.function.max_dynamic_shared
        return Launch(kernel, sizes, stream) if fits and variant.function.fits(geometry) else None


class _Route:
    """One winner at one exact shape."""

    __slots__ = ("has_run", "kernel", "last", "launcher", "values")

    def __init__(self, kernel: Kernel, values: tuple[Any, ...], made: launcher.Launcher) -> None:
        self.kernel, self.values, self.launcher, self.has_run = kernel, values, made, False
        self.last: tuple[Any, Any, Launch | None] = None, _NO_STREAM, None

    def configure(self, config: Any, stream: Any) -> Launch:
        """One shape mostly has one launch, so the last is kept if nothing in it can change."""
        grid, block, shared = config if len(config) != 2 else (config[0], config[1], 0)
        given = grid, block, stream, shared
        if (made := launch.configure(self.kernel, given)) and type(config) is tuple:
            self.last = config, stream, made
        made, self.has_run = made or self.kernel[given], True
        return made


class _Routes(dict[_Key, _Route]):
    """A new shape gets the fastest choice for sizes like it, without the general path."""

    def __init__(self) -> None:
        self.fastest: dict[_Key, _Route] = {}

    def __missing__(self, key: _Key) -> _Route:
        like = self.fastest[_rounded(key)]
        return self.keep(key, _Route(like.kernel, like.values, like.launcher))

    def keep(self, key: _Key, route: _Route) -> _Route:
        if len(self) >= _SHAPES_KEPT:
            self.clear()
        self[key] = route
        return route


def _rounded(key: _Key) -> _Key:
    parts = (memoryview(part).cast("q") if type(part) is bytes else part for part in key)
    return tuple(part if isinstance(part, int) else (*map(nearest_power, part),) for part in parts)


_SOURCE = """
def key(arguments):
    [{given}] = arguments
    return ({key})

def attempt(arguments, stream):
    try:
        [{given}] = arguments
        route = routes[({key})]
    except Unfit: return True
    [{chosen}] = route.values
    if not {where}: return True
    config = {launch}
    last_config, last_stream, made = route.last
    try:
        if stream is not last_stream or config != last_config:
            made = route.configure(config, stream)
    except (TypeError, ValueError): return True
    return route.launcher(made, ({all}))
"""


class Shortcut:
    """For one device and one set of types. It looks only at shapes: a launcher tests the rest."""

    def __init__(self, call: Call) -> None:
        space, self._routes = call.space, _Routes()
        names = {"routes": self._routes, "nearest_power": nearest_power, "Unfit": _UNFIT}
        key = [f"nearest_power(a_{name})" for name in call.counts]
        for path, leaf in (leaf for item in call.named.items() for leaf in leaves(*item)):
            if is_tensor(leaf) and (shape_of := packing.shape_of_tensors()):
                names["shape_of"] = shape_of
                key.append(f"shape_of(a_{path})")
            elif f"argument {path}" in call.arguments.operands:
                key.append(f"a_{path}.{'shape' if hasattr(leaf, 'shape') else 'nbytes'}")

        def called(role: str, function: ByName) -> str:
            names[role] = function.function
            return f"{role}({', '.join(f'{name}=a_{name}' for name in function.names)})"

        source = _SOURCE.format(
            given=_listed(call.named),
            key="".join(f"{part}, " for part in key),
            chosen=_listed(space.values),
            where=called("where", space.where) if space.where else True,
            launch=called("launch", space.launch),
            all=_listed(space.all_names),
        )
        exec(compile(source, "<launcher>", "exec"), found := dict[str, Any](names))
        self._key = found["key"]
        self.attempt: Attempt = found["attempt"]

    def learn(self, call: Call, winner: Winner, is_fastest: bool) -> None:
        kernel, variant = winner.load(call)
        if not variant.launchers_tried:  # The general path must see each of this kernel's launches.
            return
        if (kinds := types_of(call.args)) not in winner.launchers:
            args = call.all_args(winner.choice)
            winner.launchers[kinds] = launcher.generate(variant, kernel.py_func, args)
        if made := winner.launchers[kinds]:
            key, route = self._key(call.args), _Route(kernel, (*winner.choice.values(),), made)
            if is_fastest:
                self._routes.fastest[_rounded(key)] = route
            # One that has run stays: `where` may refuse it only for some of a number's values.
            if (old := self._routes.get(key)) is None or not old.has_run:
                self._routes.keep(key, route)

    def forget(self) -> None:
        self._routes.fastest.clear()
        self._routes.clear()


def _listed(names: Iterable[str]) -> str:
    return "".join(f"a_{name}, " for name in names)
