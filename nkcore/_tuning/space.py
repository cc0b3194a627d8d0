"""What `nk.autotune` was given: the choices, and the functions that are called by name."""

import functools
import inspect
import itertools
import keyword
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from nkcore._base.interrupts import call_user
from nkcore._compiler.fingerprint import Reach
from nkcore._compiler.options import KEYWORDS
from nkcore._compiler.references import jitted_source
from nkcore._kernel import geometry
from nkcore._kernel.arguments import Arguments
from nkcore._kernel.core import Kernel, kernel, kernel_state
from nkcore._kernel.parameters import Parameters
from nkcore._ops.closeness import as_tolerance
from nkcore._ops.operands import StreamChoice
from nkcore._tuning.digests import digest_of

MOST_CHOICES = 10_000
_OPTIONS = tuple(name for name in KEYWORDS if name != "checked")

Choice = dict[str, Any]
Sizes = tuple[bytes, int, int]  # as `geometry.pack` gives them


class ByName:
    """A user's function, which is given the values that it names."""

    def __init__(self, role: str, function: Callable[..., Any], known: Collection[str]) -> None:
        if not callable(function):
            raise TypeError(f"{role} must be a function, not {function!r}")
        self.function, self.names = function, list[str]()
        for one in inspect.signature(function).parameters.values():
            if one.kind is one.VAR_KEYWORD:
                self.names = list(known)
            elif one.name in known and one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                self.names.append(one.name)
            elif one.default is one.empty:
                raise TypeError(
                    f"{role} takes {one}, which is not one of {', '.join(known)}; it is given "
                    "those that it names, by keyword"
                )

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return call_user(self.function, **{name: values[name] for name in self.names})


@dataclass
class Space:
    """The fields are the arguments of `nk.autotune`."""

    kernel: Kernel
    values: dict[str, list[Any]]
    launch: ByName
    where: ByName | None
    reference: ByName | None
    rtol: float | None
    atol: float | None
    parameters: Parameters  # those that are left for the caller

    @classmethod
    def checked(
        cls, base: Any, space: Any, launch: Any, where: Any, reference: Any, rtol: Any, atol: Any
    ) -> "Space":
        if not isinstance(base, Kernel):
            raise TypeError(f"autotune takes a kernel from @nk.kernel, not {base!r}")
        if kernel_state(base).options.jit.extensions:
            raise TypeError(
                f"the extensions of kernel {base.__name__} would see every trial; convert its "
                "arguments yourself, and tune it without them"
            )
        values = _read_values(space)
        left = Parameters(_without(base, values))
        known = *left.names, *values
        made = cls(
            base,
            values,
            ByName("launch", launch, known),
            None if where is None else ByName("where", where, known),
            None if reference is None else ByName("reference", reference, left.names),
            None if rtol is None else as_tolerance(rtol, "rtol"),
            None if atol is None else as_tolerance(atol, "atol"),
            left,
        )
        for name in values.keys() - {*made.all_names, *_OPTIONS, *made.launch.names}:
            raise ValueError(
                f"{name} in the space would change nothing; it must be a parameter of kernel "
                f"{base.__name__} or of launch, or one of the options {', '.join(_OPTIONS)}"
            )
        return made

    @property
    def all_names(self) -> tuple[str, ...]:
        return kernel_state(self.kernel).parameters.names

    @functools.cached_property
    def choices(self) -> list[Choice]:
        rows = itertools.product(*self.values.values())
        return [dict(zip(self.values, row, strict=True)) for row in rows]

    @functools.cached_property
    def sizing(self) -> list[str]:
        """The caller's arguments that `launch` or `where` looks at."""
        named = {*self.launch.names, *(self.where.names if self.where else ())}
        return [name for name in self.parameters.names if name in named]

    def options(self, choice: Choice) -> dict[str, Any]:
        return {
            n: value for n, value in choice.items() if n in _OPTIONS and n not in self.all_names
        }

    def kernel_with(self, **options: Any) -> Kernel:
        """A new one, which takes its code along when it is dropped."""
        return kernel(self.kernel, cache=kernel_state(self.kernel).cache, **options)

    def read(self, args: tuple[Any, ...], stream: StreamChoice) -> Arguments:
        left, promotion = self.parameters, kernel_state(self.kernel).options.promotion
        return Arguments(left.names, args, stream.state, promotion, left.constant_type)


class Call:
    """The arguments of one call, in order, and what they come to under each choice."""

    def __init__(self, space: Space, args: tuple[Any, ...], stream: Any) -> None:
        self.space, self.args = space, args
        self.named = dict(zip(space.parameters.names, args, strict=True))
        choice = StreamChoice(stream)
        self.arguments = space.read(args, choice)
        self.stream = choice.choose(self.arguments.operands)
        sizing = (leaf for name in space.sizing for leaf in leaves(name, self.named[name]))
        self.counts = {path: n for path, n in sizing if isinstance(n, int | np.integer)}
        self.shapes = [layout.shape for layout in self.arguments.staging.layouts]
        self.extents = [*itertools.chain(*self.shapes), *map(int, self.counts.values())]
        self.rounded = tuple(map(nearest_power, self.extents))
        self.key = self.stream.context, self.arguments.signature, self.rounded

    def all_args(self, choice: Choice) -> tuple[Any, ...]:
        return tuple(map((self.named | choice).__getitem__, self.space.all_names))

    def allows(self, choice: Choice) -> bool:
        return self.space.where is None or bool(self.space.where(self.named | choice))

    def sizes(self, choice: Choice) -> Sizes | str:
        """Or why no device can launch them."""
        return pack(self.space.launch(self.named | choice))


def pack(config: Any) -> Sizes | str:
    if not isinstance(config, tuple | list) or len(config) not in (2, 3):
        raise TypeError(
            f"launch must return (grid, block) or (grid, block, sharedmem), not {config!r}"
        )
    try:
        return geometry.pack(config[0], config[1], config[2] if config[2:] else 0)
    except ValueError as error:
        return str(error)


def nearest_power(n: int) -> int:
    """The exponent of the nearest power of two. Zero has its own."""
    return (int(n) ** 2).bit_length() // 2 if n else -1


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an argument holds, each under a name such as `pair[0]`."""
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from leaves(f"{name}[{i}]", item)
    else:
        yield name, value


def _read_values(space: Any) -> dict[str, list[Any]]:
    if not isinstance(space, Mapping):
        raise TypeError(f"the space must be a dict of names and lists of values, not {space!r}")
    for name, values in space.items():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise TypeError(f"the space's keys must be names, not {name!r}")
        if not isinstance(values, Collection) or isinstance(values, str | bytes | Mapping):
            raise TypeError(f"the space must have a list of values for {name}, not {values!r}")
        if not len(values):
            raise ValueError(f"the space has no values for {name}")
    if (count := math.prod(map(len, space.values()))) > MOST_CHOICES:
        raise ValueError(
            f"the space has {count:,} choices, and autotune takes at most {MOST_CHOICES:,}; give "
            "fewer values, or tune a few names at a time"
        )
    for name, values in space.items():
        if any(hasattr(leaf, "__dlpack__") for value in values for _, leaf in leaves(name, value)):
            raise TypeError(f"the values of {name} include an array; pass that in the call")
    # A value that is listed twice must not vote twice.
    return {n: list({label_of(v): v for v in values}.values()) for n, values in space.items()}


def label_of(value: Any) -> str:
    """The same for one value in any process, and for no other."""
    if inspect.isfunction(value) or jitted_source(value):  # Its repr is an address.
        return Reach().of_value(value, set()).digest
    return digest_of(value) + repr(value)


def _without(base: Kernel, names: Collection[str]) -> FunctionType:
    """A function with the kernel's other parameters, for `Parameters` to read."""
    function, signature = base.py_func, kernel_state(base).parameters.signature
    left = [one for one in signature.parameters.values() if one.name not in names]
    only_by_position = sum(one.kind is one.POSITIONAL_ONLY for one in left)
    code = function.__code__.replace(co_posonlyargcount=only_by_position)
    defaults = tuple(one.default for one in left if one.default is not one.empty)
    made = FunctionType(
        code, function.__globals__, function.__name__, defaults, function.__closure__
    )
    vars(made)["__signature__"] = signature.replace(parameters=left)
    return made
