"""Keeps Inductor from merging a tensor with its copy where a write would tell them apart.

It replaces `x.clone()`, `x + zeros` and the like by `x`, as if nothing were ever written. Later it
writes in place, so the copy changes with the original. Graphs without a launch are left alone.
"""

import functools
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import has_side_effect
from torch.utils.checkpoint import CheckpointPolicy

from nkcore._base.imports import when_imported
from nkcore.interop._torch import aliasing

_PASSES = "torch._inductor.fx_passes.post_grad"  # Importing it warns, and only Inductor needs it.
_USE = has_side_effect(torch.ops.aten._assert_tensor_metadata.default)  # It compiles to nothing.


def keep_apart() -> None:
    when_imported(_PASSES, _add_passes)


def _add_passes() -> None:
    # The first pass that drops copies, before and after autograd's split, and the last to add any.
    _run_before("remove_noop_ops", _guard_written_inputs)
    _run_before("decompose_auto_functionalized", _separate_arguments)


def _run_before(name: str, ours: Any) -> None:
    theirs = getattr(sys.modules[_PASSES], name)

    @functools.wraps(theirs)
    def both(graph: Graph, *args: Any, **kwargs: Any) -> Any:
        if any(_is_ours(one) for node in graph.nodes for one in (node.target, *node.args[:2])):
            ours(graph)
        return theirs(graph, *args, **kwargs)

    setattr(sys.modules[_PASSES], name, both)


def _is_ours(value: Any) -> bool:
    return getattr(value, "namespace", None) == "nkcore"


def _guard_written_inputs(graph: Graph) -> None:
    """Every pass replaces a node by the same method, so that is where a copy is put back."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    exposed = {write.args[0] for write in writes}  # All that may end up in a written input.
    for node in list(graph.nodes) if writes else ():
        tags = getattr(node.target, "tags", None)
        is_reader = not exposed.isdisjoint(node.all_input_nodes)
        if is_reader and torch.Tag.pointwise not in (tags or ()):
            exposed.add(node)
        if tags is not None and not _is_view(node) and node not in writes:
            vars(node)["replace_all_uses_with"] = functools.partial(_replace_uses, exposed, node)
        if is_reader and node.op == "call_function" and not _is_view(node) and node not in writes:
            _keep_in_forward(node)


def _replace_uses(exposed: Collection[Any], old: Node, new: Any, *args: Any, **kwargs: Any) -> Any:
    base = new
    while base not in exposed and _is_view(base):
        base = base.args[0]
    if base in exposed and isinstance(old.meta.get("val"), torch.Tensor):
        with old.graph.inserting_before(old):
            new = old.graph.call_function(torch.ops.aten.clone.default, (new,))
        new.meta.update(old.meta)
        _keep_in_forward(new)
    return Node.replace_all_uses_with(old, new, *args, **kwargs)


def _keep_in_forward(node: Node) -> None:
    """Computed in the backward pass, it would read the input's new values."""
    inputs = node.graph.find_nodes(op="placeholder")
    if any(one.name.startswith("tangents") for one in inputs):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        if isinstance(node.meta.get("val"), torch.Tensor):  # The mark needs a forward use.
            with node.graph.inserting_after(node):
                node.graph.call_function(_USE, (node,)).meta["val"] = None


def _is_view(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.target, "is_view", False)


def _separate_arguments(graph: Graph) -> None:
    """No written tensor overlapped a read one in the traced launch, or an input that stays."""
    functional = torch.ops.higher_order.auto_functionalized_v2
    for node in graph.find_nodes(op="call_function", target=functional):
        if _is_ours(operator := node.args[0]):
            given = map_arg(node.kwargs, lambda argument: argument.meta["val"])
            if _writes_what_it_reads(operator, given) or _writes_kept_input(graph, given):
                node.meta["only_clone_these_tensors"] = [*range(len(given["_all_bases"]))]


def _writes_kept_input(graph: Graph, given: Any) -> bool:
    """Inductor writes in place to any view of an input that has another dtype, even a copy's."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    kept = {*graph.find_nodes(op="placeholder")} - {write.args[0] for write in writes}
    return any(
        isinstance(tensor := node.meta.get("val"), torch.Tensor)
        and tensor.dtype != base.dtype
        and aliasing.may_overlap(base, tensor)
        for node in kept
        for base in given["_all_bases"]
    )


def _writes_what_it_reads(operator: Any, given: Any) -> bool:
    names = [parameter.name for parameter in operator._schema.arguments[2:]]
    indices = [given.get(f"_{name}_base_index") for name in names]
    bases = [None if index is None else given["_all_bases"][index] for index in indices]
    writes = [view for view in aliasing.from_bases(given["views"], bases) if view is not None]
    reads = [given[name] for name in names if isinstance(given.get(name), torch.Tensor)]
    return any(aliasing.may_overlap(write, read) for write in writes for read in reads)
