"""Names what keeps an allocation alive, by following references from variables and tracebacks.

The search runs only on request, so allocating pays nothing for it. Of the objects that it
passes, it calls only other libraries' arrays, for their addresses.
"""

import builtins
import gc
import inspect
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from nkcore._base import Layout
from nkcore._memory.allocation import Allocation, AllocationRef, exported
from nkcore._memory.callers import PACKAGE, ipython_shell
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

Root = tuple[str, object]

_NAMES_PER_BLOCK = 4
_MOST_OBJECTS = 2_000_000
_DEAD_ENDS = int, float, str, bytes, type(None), CodeType, ModuleType, Context, StreamState, Layout
_LAST_ERROR = ("last_exc", "last_value", "last_traceback", "last_type")
_OUTPUT_ALIAS = re.compile(r"_{1,3}|_\d+|_oh|Out")
HISTORY = "Out[", "the traceback", "an earlier output"  # How the names from `_history` start.


def find(wanted: Collection[Allocation], *, in_libraries: bool) -> dict[Allocation, list[str]]:
    """The holders of each, nearest first. `in_libraries` looks further for those that have none."""
    names = {allocation: _outside_python(allocation) for allocation in wanted}
    if any(allocation.refs for allocation in wanted):
        _search([*_history(), *_variables(of_user=True)], names, _NAMES_PER_BLOCK)
    nameless = {allocation: found for allocation, found in names.items() if not found}
    if nameless and in_libraries:
        _search(_variables(of_user=False), nameless, 1)
    return names


def _outside_python(allocation: Allocation) -> list[str]:
    if allocation.lent:
        return ["another process, or a handle on its way to one"]
    return [] if allocation.refs else ["queued work"]


def _search(roots: Iterable[Root], names: dict[Allocation, list[str]], most: int) -> None:
    """Breadth first from all roots at once. At most `most` of them pass through any one object."""
    arrays = AllocationRef, *_foreign_array_types()
    roles: dict[int, str] = {}  # By the type's id, because a metaclass can forbid hashing.
    # Every function refers to its module's variables, which are roots in their own right.
    walls = [*_namespaces(), ipython_shell()]
    reached_from: dict[int, tuple[str, ...]] = {id(wall): ("",) * most for wall in walls}
    kept: list[object] = []  # Only a live object's id is unique.
    missing = most * len(names)
    level = [(name, [obj]) for name, obj in roots]
    while level and missing and len(reached_from) < _MOST_OBJECTS:
        kept.append(level)
        following = []
        for name, objects in level:
            containers = []
            for obj in objects:
                kind = type(obj)
                found = roles.get(id(kind)) or roles.setdefault(id(kind), _role(arrays, kind))
                if found == "dead end" or (found == "class" and _is_library_class(obj)):
                    continue
                earlier = reached_from.get(id(obj), ())
                if len(earlier) >= most or name in earlier:
                    continue
                reached_from[id(obj)] = (*earlier, name)
                if found != "array":
                    containers.append(obj)
                elif (held := _allocation_of(obj)) in names and name not in names[held]:
                    missing -= len(names[held]) < most
                    names[held].append(name)
            if containers:
                following.append((name, gc.get_referents(*containers)))
        level = following


def _role(arrays: tuple[type, ...], kind: type) -> str:
    if issubclass(kind, _DEAD_ENDS):
        return "dead end"
    return "array" if issubclass(kind, arrays) else "class" if issubclass(kind, type) else "other"


def _foreign_array_types() -> list[type]:
    places = ("torch", "Tensor"), ("cupy", "ndarray")
    found = (getattr(sys.modules.get(module), name, None) for module, name in places)
    return [np.ndarray, *filter(None, found)]


def _allocation_of(obj: Any) -> Allocation | None:
    """Other libraries' arrays hold our memory from native code, so they are matched by address."""
    if isinstance(obj, AllocationRef):
        return obj.allocation
    try:
        if isinstance(obj, np.ndarray):
            ptr = np.asarray(obj).ctypes.data
        else:
            ptr = obj.data_ptr() if hasattr(obj, "data_ptr") else obj.data.ptr
    except Exception:  # A sparse or fake tensor has no address, and each refuses in its own way.
        return None
    with process.lock:
        return exported.covering(ptr, ptr + 1)


_LIBRARY_FOLDERS = (PACKAGE, "<frozen", f"{sysconfig.get_path('stdlib')}/")


def _is_users(filename: object) -> bool:
    if not isinstance(filename, str):
        return False
    return not (filename.startswith(_LIBRARY_FOLDERS) or "-packages/" in filename)


def _is_users_module(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") == "__main__" or _is_users(namespace.get("__file__"))


def _is_library_class(obj: object) -> bool:
    name = type.__dict__["__dict__"].__get__(obj).get("__module__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return type(module) is not ModuleType or not _is_users_module(vars(module))


def _namespaces() -> list[dict[str, Any]]:
    # A lazy module would load itself if it were asked for its variables in the usual way.
    modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
    found = [object.__getattribute__(module, "__dict__") for module in modules]
    shell = ipython_shell()
    found += [] if shell is None else [shell.user_ns]
    return list({id(namespace): namespace for namespace in found}.values())


def _variables(of_user: bool) -> Iterator[Root]:
    shell = ipython_shell()
    for frame in _running_frames():
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and _is_users(code.co_filename) == of_user:
            yield from ((f"`{name}` in {code.co_name}()", obj) for name, obj in _locals(frame))
    for namespace in _namespaces():
        is_shells = shell is not None and namespace is shell.user_ns
        if (is_shells or _is_users_module(namespace)) != of_user:
            continue
        module = namespace.get("__name__", "__main__")
        prefix = "" if module == "__main__" else f"{module}."
        aliases = _output_aliases(shell, namespace) if is_shells else set()
        for name, obj in list(namespace.items()):
            if name not in aliases:
                yield f"`{prefix}{name}`", obj


def _output_aliases(shell: Any, namespace: dict[str, Any]) -> set[str]:
    """The names such as `_` and `_7` that IPython set, and the user did not."""
    stored = {id(shell.user_ns.get("_oh", {})), *map(id, _outputs(shell))}
    found = list(namespace.items())
    return {name for name, obj in found if id(obj) in stored and _OUTPUT_ALIAS.fullmatch(name)}


def _outputs(shell: Any) -> list[object]:
    """IPython keeps some that have left `Out`: after `%reset out`, or when its cache is full."""
    hidden = [*shell.user_ns_hidden.items(), *vars(shell.displayhook).items()]
    outputs = shell.user_ns.get("_oh", {})
    kept = [obj for name, obj in hidden if _OUTPUT_ALIAS.fullmatch(name) and obj is not outputs]
    return [*outputs.values(), *kept]


def _running_frames() -> list[FrameType]:
    # Without the GIL, reading a frame that another thread is running can crash the process.
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    frames = []
    frame: FrameType | None
    for frame in sys._current_frames().values() if has_gil else [sys._getframe()]:
        while frame is not None:
            if not frame.f_code.co_filename.startswith(PACKAGE):
                frames.append(frame)
            frame = frame.f_back
    return frames


def _locals(frame: FrameType) -> list[tuple[str, object]]:
    snapshot = frame.f_locals
    found = list(snapshot.items())
    # Before Python 3.13 the frame keeps this snapshot, which would outlive a later `del`. It must
    # stay if the function holds it as `locals()`, or if a debugger will write it back.
    is_debugged = isinstance(frame.f_trace, (FunctionType, MethodType))
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and not is_debugged:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def _history() -> Iterator[Root]:
    error = getattr(sys, "last_value", None)
    name = f"the traceback of the last {'error' if error is None else type(error).__name__}"
    yield from ((name, getattr(sys, attribute, None)) for attribute in _LAST_ERROR)
    if (shell := ipython_shell()) is None:
        yield "`_`", getattr(builtins, "_", None)
        return
    drawn = getattr(shell.InteractiveTB, "tb", None)  # A SyntaxError does not replace this one.
    is_last = drawn is getattr(sys, "last_traceback", None)
    yield name if is_last else "the traceback of an earlier error", drawn
    numbered = dict(shell.user_ns.get("_oh", {}))
    yield from ((f"Out[{n}]", obj) for n, obj in numbered.items())
    named = set(map(id, numbered.values()))
    yield from (("an earlier output", obj) for obj in _outputs(shell) if id(obj) not in named)


def forget_history() -> None:
    """Drop the last traceback, and the outputs that an interactive shell has stored."""
    for attribute in _LAST_ERROR:
        vars(sys).pop(attribute, None)
    if (shell := ipython_shell()) is None:
        if hasattr(sys, "ps1") and not callable(vars(builtins).get("_")):  # gettext's `_` stays.
            vars(builtins).pop("_", None)
        return
    shell.InteractiveTB.tb = shell.last_execution_result = None
    # The user's come first, because the others say which of them are IPython's.
    for namespace in (vars(builtins), shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        for name in _output_aliases(shell, namespace) - {"_oh", "Out"}:
            if name.strip("_"):
                del namespace[name]
            else:
                namespace[name] = ""  # What `_` is before the first output.
    shell.user_ns.get("_oh", {}).clear()
