"""The compiler's errors, cut down to the user's line and what is wrong with it."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from nkcore._base import Error
from nkcore._compiler.signature import Signature

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLACE = re.compile(
    r'File "([^"]+)", line (\d+)|(?:^During: .* at|Raised from) (.+) \((\d+)\)$', re.MULTILINE
)
_END_OF_REASON = re.compile(r'^\s*(File "|During: |There are \d+ candidate|Known signatures)', re.M)
_NOISE = re.compile(
    r"Failed in \w+ mode pipeline \(step: .*\)|Internal error at <.*>\."
    r"|- Resolution failure for .*:"
)
_SPECIFIC = re.compile(r"raised a specific error:\s+\w+: (?!Failed in)(.*)")
_FROM_LANG = re.compile(r"raised from .*kernels/lang_\w+\.py")
_NESTED = re.compile(r"No implementation of|- Resolution failure")
_INTERNAL = re.compile(
    r"Internal error|No definition for lowering|Cannot cast|Resolution failure|ERROR_[A-Z]"
)
_CALLABLE = re.compile(
    r"Function\(<(?:built-in function|function|intrinsic|class) '?([\w.]+).*?>\)"
)
_COMPILERS = ("numba", "numba.cuda", "nkcore._compiler", "nkcore.kernels")
_ADVICE = {
    r"NRT required|function (empty|zeros|ones|full)>|\(list\(": (
        "a kernel cannot allocate arrays, lists or strings; use cuda.local.array, loops over "
        "elements, and print(a, b)"
    ),
    r"\AUntyped.*<class 'function'>": "decorate that function with @cuda.jit(device=True)",
    r"\A.*array\(\w+, 0d": "read the element of an array with no axes as a[()]",
    r"Only accept returning of array": (
        "no function can return a new array or a slice, and some of NumPy's need to; pass indices, "
        "or loop over elements"
    ),
    r"\A.*(reflected (list|set)|<class 'dict'>)": "make that global a tuple or a NumPy array",
    r"Numba type of <class 'nkcore.*Array'>": "pass that array as an argument",
    r"uses too much shared data": "static shared arrays can have 48 KiB in all; make them smaller",
    r"to none for '\$\w*return_value": "a kernel cannot return a value; write it to an array",
    r"has a \*\* parameter|to signature '\(.*\*\*\w|in fold_arguments\Z|got \{'|type: 'dict'": (
        "Numba has no ** parameters; give each parameter of the function that is called a name"
    ),
    r"with kwdefaults": "an inner function can have no defaults after a *; take the * out",
    r"\ANo impl.*signature: m(ax|in)\((\w*Tuple.*Tuple|.*\bbool\b)": (
        "min and max take numbers; convert a bool with int(), and choose between tuples with an if"
    ),
    r"Literal\[Expr\]\(make_function": (
        "a function that is passed on can have only literals as its defaults"
    ),
    r"imprecise type: UndefinedFunctionType": (
        "a helper that is chosen at run time cannot be passed on; make the call in each branch"
    ),
}
_PLAINER = (
    "write this with plainer operations: loops over elements, `math` functions, and 16-bit floats "
    "converted with np.float32"
)
_NOT_ON_THE_CPU = "is not available on the CPU device"
_SOURCE_ERRORS = {
    *("NumbaError", "UnsupportedBytecodeError", "NotImplementedError"),
    *("NvvmError", "nvvmError", "LinkerError", "nvJitLinkError"),
}


def is_the_kernels_fault(error: Exception) -> bool:
    """Numba also lets plain exceptions out when it meets a statement that it cannot handle."""
    if isinstance(error, (Error, MemoryError, OSError)):
        return False
    return _is_the_compilers(error) or bool(_places(error, ""))


def _is_the_compilers(error: Exception) -> bool:
    """By name, because Numba and numba-cuda each have their own classes."""
    return any(kind.__name__ in _SOURCE_ERRORS for kind in type(error).__mro__)


def explain(
    error: Exception,
    function: FunctionType,
    signature: Signature,
    for_the_cpu: Callable[[], object] | None = None,
) -> TypeError:
    """A GPU's error gets the advice of the CPU device too, for which `for_the_cpu` compiles."""
    code = function.__code__
    places, summary, advice = _read(error)
    if for_the_cpu is not None:
        try:
            for_the_cpu()
        except Exception as other:
            their_places, their_summary, their_advice = _read(other)
            if places[:1] in ([], their_places[:1]) and _NOT_ON_THE_CPU not in their_summary:
                places, advice = places or their_places, their_advice or advice
        else:
            advice = f"only the CPU device compiles this, not numba-cuda; {advice or _PLAINER}"
    places = places or [(code.co_filename, code.co_firstlineno)]
    kernel = f"{function.__name__}({', '.join(map(str, signature))})"
    lines = [f"{places[0][0]}:{places[0][1]}: cannot compile kernel {kernel}"]
    lines += [*_quoted(*places[0]), *filter(None, (summary, advice))]
    for filename, line in places[1:]:
        lines += [f"called from {filename}:{line}", *_quoted(filename, line)]
    result = TypeError("\n".join(lines))
    vars(result)["_is_about_source"] = True
    return result


def is_about_source(error: BaseException) -> bool:
    """Whether the message says where the fault is, so that nkcore's frames would only be noise."""
    return "_is_about_source" in vars(error)


def _places(error: Exception, text: str) -> list[tuple[str, int]]:
    """The lines of the user's that the error mentions, innermost first."""
    found = [(m[1] or m[3], int(m[2] or m[4])) for m in _PLACE.finditer(text)]
    # Some errors carry no place, but the compiler's frames know which statement they were at.
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    holders = [error, *(names.get("constraint") or names.get("inst") for names in frames[::-1])]
    places: list[Any] = [getattr(holder, "loc", None) for holder in holders]
    for place in places:
        if getattr(place, "line", None):
            found.append((place.filename, place.line))
    distinct = dict.fromkeys((_absolute(name), line) for name, line in found)
    return [(name, line) for name, line in distinct if not _is_in_compiler(name)]


def _is_in_compiler(filename: str) -> bool:
    folders = [f for name in _COMPILERS for f in getattr(sys.modules.get(name), "__path__", ())]
    return any(Path(filename).resolve().is_relative_to(Path(f).resolve()) for f in folders)


def _absolute(filename: str) -> str:
    """Numba shortens paths, even those of notebook cells, which are not on disk."""
    return filename if filename.startswith("<") else os.path.abspath(filename)


def _quoted(filename: str, line: int) -> list[str]:
    source = linecache.getline(filename, line).strip()
    return [f"    {source}"] if source else []


def _read(error: Exception) -> tuple[list[tuple[str, int]], str, str]:
    """Where it is, what is wrong, and what to do."""
    text = _COLOUR.sub("", str(error))
    head = _NOISE.sub("", _END_OF_REASON.split(text)[0])
    lines = [line.strip().removeprefix(">>> ") for line in head.splitlines() if line.strip()]
    summary = _CALLABLE.sub(r"\1", " ".join(lines))
    if not _is_the_compilers(error):
        summary = f"the compiler failed here with {type(error).__name__}: {summary}"
        text += "".join(f"\nin {frame.name}" for frame in traceback.extract_tb(error.__traceback__))
    advice = [words for sign, words in _ADVICE.items() if re.search(sign, f"{summary}\n{text}")]
    specific = [line for line in _SPECIFIC.findall(text) if not _NESTED.match(line)]
    if specific and _FROM_LANG.search(text):  # It says all, in the same words for both devices.
        return _places(error, text), specific[0], ""
    is_internal = not _is_the_compilers(error) or not summary or _INTERNAL.search(text)
    return _places(error, text), summary, [*advice, *specific, _PLAINER if is_internal else ""][0]
