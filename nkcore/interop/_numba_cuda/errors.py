"""nkcore's errors as the ones that a numba-cuda program catches."""

import builtins
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, ParamSpec, TypeVar

from numba import cuda
from numba.core.errors import TypingError
from numba.cuda.cudadrv.driver import CudaAPIError

from nkcore._base import DeviceError, Error, KernelError, OutOfMemoryError
from nkcore._compiler.diagnostics import is_about_source
from nkcore.interop._numba_cuda import findings

_P = ParamSpec("_P")
_R = TypeVar("_R")

_INVALID_VALUE, _OUT_OF_MEMORY, _UNKNOWN = 1, 2, 999
_RAISED = re.compile(r"\): (?:raised (\w+)|assertion failed)(: .*)?$", re.MULTILINE)
# numba-cuda has a class of its own, which Numba's built-in `numba.cuda` has not.
_TYPING: Any = [cuda.core.errors.TypingError] if hasattr(cuda, "core") else []
# numba-cuda launches with cuda.core, which has one too.
_LAUNCHING: Any = getattr(sys.modules.get("cuda.core._utils.cuda_utils"), "CUDAError", Exception)


class KernelTypingError(*_TYPING, TypingError, TypeError):  # type: ignore[misc]
    """A kernel does not compile."""

    def __init__(self, message: str) -> None:
        TypingError.__init__(self, message, highlighting=False)


class InvalidValueError(CudaAPIError, ValueError, _LAUNCHING):  # type: ignore[misc]
    """What numba-cuda leaves to the driver to refuse."""


def invalid(reason: object) -> Exception:
    return InvalidValueError(_INVALID_VALUE, f"CUDA_ERROR_INVALID_VALUE: {reason}")


def translated(error: Exception) -> Exception:
    made: Exception = error
    if isinstance(error, KernelError):
        findings.note(error)
    elif isinstance(error, OutOfMemoryError):
        made = CudaAPIError(_OUT_OF_MEMORY, f"CUDA_ERROR_OUT_OF_MEMORY: {error}")
    elif isinstance(error, DeviceError):
        made = CudaAPIError(_UNKNOWN, str(error))
    elif is_about_source(error):
        made = KernelTypingError(str(error))
    return made


def translating(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For each function that allocates, queues or waits."""

    @functools.wraps(function)
    def call(*args: _P.args, **named: _P.kwargs) -> _R:
        try:
            return function(*args, **named)
        except Error as error:
            raise translated(error) from None

    return call


def raised_by_kernel(error: KernelError, names: dict[str, Any]) -> Exception | None:
    """The exception of the `raise` or `assert` that failed. The error has only its name."""
    if (match := _RAISED.search(str(error))) is None:
        return None
    name = match[1] or "AssertionError"
    kinds = {kind for kind in _descendants(Exception) if kind.__name__ == name}
    kinds = {kind for kind in kinds if kind is (vars(builtins) | names).get(name)} or kinds
    if len(kinds) != 1:
        return None
    return kinds.pop()(
        f"In function {error.kernel!r}, file {error.filename}, line {error.line}, "
        f"tid={list(error.thread[::-1])} ctaid={list(error.block[::-1])}{match[2] or ''}"
    )


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _descendants(each)


def not_served(name: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"nkcore does not serve {name}{advice and '; '}{advice}")


def refusal(name: str, advice: str = "") -> Callable[..., NoReturn]:
    """Stands for a function or a method."""

    def refuse(*args: Any, **named: Any) -> NoReturn:
        raise not_served(name, advice)

    return refuse
