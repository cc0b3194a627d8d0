"""The operators that launch kernels: one for each pattern of arguments, shared by all kernels.

An operator's first argument is the launch as source text, such as `scale_0[a[0], 256](a[1], 2.0)`.
PyTorch's disk caches keep only that text and the operator's name, which says what is written. What
the text names is looked up in this process, so a cached graph never runs an old kernel.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

READ, WRITTEN, INTEGER, NUMBER = "rwin"
_TYPES = {READ: "Tensor", WRITTEN: "Tensor(a{}!)", INTEGER: "SymInt", NUMBER: "Scalar"}

_library = torch.library.Library("nkcore", "FRAGMENT")
_objects: dict[str, Any] = {"np": np}  # Kept for good: a backward pass may outlive their names.
_names: dict[int, str] = {}
_launches: dict[str, Callable[..., None]] = {}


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


def operator_for(source: str, pattern: str, is_capturable: bool) -> Any:
    _launches[source] = function_of(source)
    return _define(pattern, is_capturable)


def _run(source: str, *args: Any) -> None:
    _launches[source](*args)


@functools.cache
def _define(pattern: str, is_capturable: bool) -> Any:
    suffix = pattern if is_capturable else f"{pattern}_uncaptured"
    parameters = (f"{_TYPES[kind].format(i)} a{i}" for i, kind in enumerate(pattern))
    schema = f"({', '.join(['str source', *parameters])}) -> ()"
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    tags += [] if is_capturable else [torch.Tag.cudagraph_unsafe]

    name = _library.define(f"launch_{suffix}{schema}", tags=tags)
    _library.impl(name, _run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"nkcore::{name}", lambda *args: None, lib=_library)
    launch = getattr(torch.ops.nkcore, name).default
    if WRITTEN not in pattern:  # It prints or asserts, and would be removed as dead code.
        torch.library._register_effectful_op(launch, torch.library.EffectType.ORDERED, lib=_library)
        return launch

    # Autograd must see the writes while it is traced. This layer is gone from the compiled graph.
    def write(source: str, *args: Any) -> None:
        launch(source, *args)
        torch.autograd.graph.increment_version(
            [tensor for tensor, kind in zip(args, pattern, strict=True) if kind == WRITTEN]
        )

    name = _library.define(f"write_{suffix}{schema}", tags=tags)
    _library.impl(name, write, "CompositeImplicitAutograd")
    return getattr(torch.ops.nkcore, name).default
