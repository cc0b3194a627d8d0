"""Ways in which Inductor miscompiles operators that write, mended for nkcore's alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


def lower_with_care(operator: Any, written: Collection[str]) -> None:
    lowering.make_fallback(operator, warn=False)
    fallback = lowering.lowerings[operator]
    names = [argument.name for argument in operator._schema.arguments]

    def by_name(args: Any, kwargs: Any) -> dict[str, Any]:
        return dict(zip(names, args, strict=False), **kwargs)

    def lower(*args: Any, **kwargs: Any) -> Any:
        nodes = by_name(V.graph.current_node.args, V.graph.current_node.kwargs)
        for name, tensor in by_name(args, kwargs).items():
            if name in written and tensor is not None:
                tensor.realize()
                _take_out_of_concatenation(tensor, nodes[name])
                # Or `y = 2 * x`, from before the write to `x`, might be computed after it.
                V.graph.mark_buffer_mutated(tensor.get_name())
        return fallback(*args, **kwargs)

    lowering.lowerings[operator] = lower


def keep_out_of_cuda_graphs(operator: Any) -> None:
    """For an operator with effects, whose `cudagraph_unsafe` tag Inductor does not see."""
    lowering.make_fallback(operator, warn=False)
    fallback = lowering.lowerings[operator]

    def lower(*args: Any, **kwargs: Any) -> Any:
        V.graph.disable_cudagraphs_reason = "an nkcore kernel that cannot be captured"
        return fallback(*args, **kwargs)

    lowering.lowerings[operator] = lower


def _take_out_of_concatenation(tensor: Any, node: Any) -> None:
    """The parts of a `torch.cat` are computed inside its result, so a write would change both."""
    buffer = V.graph.try_get_buffer(tensor.get_name())
    is_part = isinstance(getattr(buffer, "layout", None), ir.NonOwningLayout)
    if is_part or isinstance(buffer, ir.ConcatKernel):
        copy = ir.ExternKernel.require_exact_strides(lowering.clone(tensor), tensor.get_stride())
        tensor.data = V.graph.env[node].data = copy.data


def copy_bases_by_value() -> None:
    """PyTorch copies a written tensor by its place in the storage, which Inductor can change.

    It drops the clone in `y = x[2:].clone()`, and an operator that writes `y` then gets `x[:-2]`.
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
