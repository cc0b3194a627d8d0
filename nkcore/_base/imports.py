"""Calls for when another library has been imported. None is ever imported here."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, Callable[[], object]] = {}


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Now if it is loaded, and otherwise as soon as it is."""
    if sys.modules.get(name) is not None:
        callback()
        return
    if not _callbacks:
        sys.meta_path.insert(0, _Finder())
    _callbacks[name] = callback


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _callbacks[self._spec.name]()
