"""nkcore's errors as the ones that a numba-cuda program catches."""

import builtins
import functools
import re
from collections.abc import Callable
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


class KernelTypingError(*_TYPING, TypingError, TypeError):  # type: ignore[misc]
    """A kernel does not compile."""

    def __init__(self, message: str) -> None:
        TypingError.__init__(self, message, highlighting=False)


class InvalidValueError(CudaAPIError, ValueError):  # type: ignore[misc]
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
    """The exception of the `raise` or `assert` that failed, if the kernel's globals name it."""
    if (match := _RAISED.search(str(error))) is None:
        return None
    kind = (vars(builtins) | names).get(match[1] or "AssertionError")
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return None
    return kind(
        f"In function {error.kernel!r}, file {error.filename}, line {error.line}, "
        f"tid={list(error.thread[::-1])} ctaid={list(error.block[::-1])}{match[2] or ''}"
    )


def not_served(name: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"nkcore does not serve {name}{advice and '; '}{advice}")


def refusal(name: str, advice: str = "") -> Callable[..., NoReturn]:
    """Stands for a function or a method."""

    def refuse(*args: Any, **named: Any) -> NoReturn:
        raise not_served(name, advice)

    return refuse
