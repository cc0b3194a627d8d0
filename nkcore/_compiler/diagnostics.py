"""The compiler's errors, cut down to the user's line and what is wrong with it."""

import linecache
import os
import re
from pathlib import Path
from types import FunctionType

from nkcore._compiler.signature import Signature

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|^During: .* at (.+) \((\d+)\)$', re.MULTILINE)
_END_OF_REASON = re.compile(r'^\s*(File "|During: |There are \d+ candidate|Known signatures)', re.M)
_NOISE = re.compile(r"Failed in \w+ mode pipeline \(step: .*\)|Internal error at <.*>\.")
_SPECIFIC = re.compile(r"raised a specific error:\s+\w+: (?!Failed in)(.*)")
_CALLABLE = re.compile(r"Function\(<(?:built-in function|function|intrinsic|class) '?([\w.]+).*?>\)")
_COMPILER_FOLDERS = {"numba", "numba_cuda", "_compiler"}
_REWRITTEN = (
    "pytest has rewritten an `assert` in this kernel; put PYTEST_DONT_REWRITE in the module's "
    "docstring, or move the kernel out of the test module"
)


def explain(error: Exception, function: FunctionType, signature: Signature) -> TypeError:
    text, code = _COLOUR.sub("", str(error)), function.__code__
    places = _places(error, text) or [(code.co_filename, code.co_firstlineno)]
    kernel = f"{function.__name__}({', '.join(map(str, signature))})"
    reason = _REWRITTEN if "@pytest_ar" in code.co_names else _reason(text)
    lines = [f"{places[0][0]}:{places[0][1]}: cannot compile kernel {kernel}"]
    lines += [*_quoted(*places[0]), reason]
    for filename, line in places[1:]:
        lines += [f"called from {filename}:{line}", *_quoted(filename, line)]
    result = TypeError("\n".join(lines))
    vars(result)["_is_about_source"] = True
    return result


def is_about_source(error: BaseException) -> bool:
    """Whether the message says where the fault is, so that nkcore's frames would only be noise."""
    return "_is_about_source" in vars(error)


def _places(error: Exception, text: str) -> list[tuple[str, int]]:
    """The lines of the user's that the message mentions, innermost first."""
    found = [(m[1] or m[3], int(m[2] or m[4])) for m in _PLACE.finditer(text)]
    if not found and getattr(place := getattr(error, "loc", None), "line", None):
        found = [(place.filename, place.line)]  # type: ignore[union-attr]
    ours = [(name, line) for name, line in found if _COMPILER_FOLDERS.isdisjoint(Path(name).parts)]
    return list(dict.fromkeys((_absolute(name), line) for name, line in ours))


def _absolute(filename: str) -> str:
    """Numba shortens paths, even those of notebook cells, which are not on disk."""
    return filename if filename.startswith("<") else os.path.abspath(filename)


def _quoted(filename: str, line: int) -> list[str]:
    source = linecache.getline(filename, line).strip()
    return [f"    {source}"] if source else []


def _reason(text: str) -> str:
    head = _NOISE.sub("", _END_OF_REASON.split(text)[0])
    lines = [line.strip().removeprefix(">>> ") for line in head.splitlines() if line.strip()]
    summary = _CALLABLE.sub(r"\1", " ".join(lines))
    return "\n".join([summary, *list(dict.fromkeys(_SPECIFIC.findall(text)))[:2]])
