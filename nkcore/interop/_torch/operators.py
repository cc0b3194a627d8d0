"""The operators that launch kernels: one for each pattern of arguments, shared by all kernels.

An operator's first argument is the launch as source text, such as `scale_0[a[0], 256](a[1], 2.0)`.
PyTorch's disk caches keep only that text and the operator's name, which says what is written. What
the text names is looked up in this process, so a cached graph never runs an old kernel.
"""

import functools
import itertools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nkcore.interop._torch import aliasing, copies, inductor

READ, WRITTEN, INTEGER, NUMBER = "rwin"
_TYPES = {READ: "Tensor", WRITTEN: "Tensor(a{}!)?", INTEGER: "SymInt", NUMBER: "Scalar"}

# A cached graph holds what this package made of a launch, so another nkcore must not find it.
_REVISION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

_library = torch.library.Library("nkcore", "FRAGMENT")
_objects: dict[str, Any] = {"np": np}  # Kept for good: a backward pass may outlive their names.
_names: dict[int, str] = {}
_launches: dict[str, Callable[..., None]] = {}

inductor.copy_bases_by_value()
copies.keep_apart()


def name_of(value: Any) -> str:
    """A name for source text, which is the same in each run of a program."""
    if id(value) not in _names:
        stem = re.sub(r"\W", "_", getattr(value, "__name__", type(value).__name__))
        name = next(name for i in itertools.count() if (name := f"{stem}_{i}") not in _objects)
        _names[id(value)], _objects[name] = name, value
    return _names[id(value)]


def function_of(source: str) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(f"lambda *a: {source}", _objects)
    return function


def operator_for(source: str, pattern: str, is_capturable: bool) -> tuple[Any, str]:
    """The operator and its first argument. One more follows for each letter of the pattern."""
    source = f"{source} # {_REVISION:x}"
    _launches[source] = function_of(source)
    return _define(pattern, is_capturable), source


def _run(source: str, views: list[int], *args: Any) -> None:
    _launches[source](*(aliasing.from_bases(views, args) if views else args))


@functools.cache
def _define(pattern: str, is_capturable: bool) -> Any:
    suffix = pattern if is_capturable else f"{pattern}_uncaptured"
    parameters = "".join(f", {_TYPES[kind].format(i)} a{i}" for i, kind in enumerate(pattern))
    written = [slot for slot, kind in enumerate(pattern) if kind == WRITTEN]
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    tags += [] if is_capturable else [torch.Tag.cudagraph_unsafe]

    name = _library.define(f"run_{suffix}(str source, SymInt[] views{parameters}) -> ()", tags=tags)
    _library.impl(name, _run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    run = getattr(torch.ops.nkcore, name).default
    torch.library.register_fake(run, lambda *args: None, lib=_library)
    if written:
        inductor.lower_with_care(run, [f"a{slot}" for slot in written])
    else:  # It would be removed as dead code.
        torch.library._register_effectful_op(run, torch.library.EffectType.ORDERED, lib=_library)
        if not is_capturable:
            inductor.keep_out_of_cuda_graphs(run)

    # This layer runs while autograd traces the graph, and is gone from the compiled code.
    def launch(source: str, *args: Any) -> None:
        views, bases = aliasing.to_bases(args, written)
        run(source, views, *bases)
        torch.autograd.graph.increment_version([args[slot] for slot in written])

    name = _library.define(f"launch_{suffix}(str source{parameters}) -> ()", tags=tags)
    _library.impl(name, launch, "CompositeImplicitAutograd")
    return torch.fx.node.has_side_effect(getattr(torch.ops.nkcore, name).default)
