"""Keeps Dynamo out of nkcore's functions, and out of all that they call."""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch._C._dynamo import eval_frame

from nkcore._kernel import launcher

_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func")
_REASON = "of nkcore's calls, only a kernel's launch can be part of a graph"


def keep_out_of_nkcore() -> None:
    """Modules that load later are reached only through these."""
    for name, module in list(sys.modules.items()):
        if name.startswith("nkcore.") and not name.startswith(("nkcore.kernels", __package__)):
            for value in list(vars(module).values()):
                for function in _functions(value, name):
                    keep_out_of(function)
    launcher.for_each(lambda made: _skip_frames(made.__code__))


def keep_out_of(function: Any) -> None:
    """As `torch.compiler.disable` does, but with no wrapper for eager calls to pay for."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    # A wrapper from another library, such as contextlib's, shares its code with other users.
    if function.__globals__.get("__name__", "").startswith("nkcore."):
        _skip_frames(function.__code__)


def _functions(value: Any, module: str) -> Iterator[FunctionType]:
    if isinstance(value, type):
        if value.__module__ == module:
            for member in vars(value).values():
                if not isinstance(member, type):  # A ctypes class is a member of itself.
                    yield from _functions(member, module)
        return
    if isinstance(value, FunctionType) and value.__module__ == module:
        yield value
    if type(value).__module__ in ("builtins", "functools") and not isinstance(value, type(sys)):
        for name in _WRAPPED:
            if (inner := getattr(value, name, None)) is not None:
                yield from _functions(inner, module)


def _skip_frames(code: CodeType) -> None:
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
    else:  # Before PyTorch 2.7 the frames below could not be skipped too.
        eval_frame.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip_frames(constant)
