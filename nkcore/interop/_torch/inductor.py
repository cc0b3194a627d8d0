"""Two ways in which Inductor miscompiles operators that write, mended for nkcore's alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._inductor import lowering
from torch._inductor.virtualized import V


def finish_reads_before(operator: Any, written: Collection[str]) -> None:
    """With `y = 2 * x` before an operator that writes `x`, Inductor may compute `y` after it."""
    lowering.make_fallback(operator, warn=False)
    fallback = lowering.lowerings[operator]
    names = [argument.name for argument in operator._schema.arguments]

    def lower(*args: Any, **kwargs: Any) -> Any:
        for name, tensor in (*zip(names, args, strict=False), *kwargs.items()):
            if name in written and tensor is not None:
                tensor.realize()
                V.graph.mark_buffer_mutated(tensor.get_name())
        return fallback(*args, **kwargs)

    lowering.lowerings[operator] = lower


def copy_bases_by_value() -> None:
    """PyTorch copies a written tensor by its place in the storage, which Inductor can change.

    With `y = x[2:].clone()` it drops the clone, and an operator that writes `y` is given the elements of `x[:-2]`.
    """
    theirs = auto_functionalize._generate_new_op_kwargs_from_bases

    def ours(schema: Any, kwargs: Any, bases: Any, to_copy: Any, *rest: Any, **more: Any) -> Any:
        if schema.name.startswith("nkcore::"):
            bases = [_copy(base) if i in to_copy else base for i, base in enumerate(bases)]
            to_copy = ()
        return theirs(schema, kwargs, bases, to_copy, *rest, **more)

    auto_functionalize._generate_new_op_kwargs_from_bases = ours


def _copy(tensor: Any) -> Any:
    """Not with `copy_`, which Inductor would turn into a second name for `tensor`."""
    return torch.ops.aten.copy(tensor.new_empty_strided(tensor.shape, tensor.stride()), tensor)
