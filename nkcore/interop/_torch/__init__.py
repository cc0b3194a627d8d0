"""Makes launches operators under `torch.compile`. Only this file is imported without PyTorch.

Nothing here is on the path of an eager launch: Dynamo is told what to trace in its place.
"""

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def prepare_for_dynamo() -> None:
    """Now if it is loaded, and otherwise as soon as it is."""
    if sys.modules.get(_DYNAMO) is None:
        sys.meta_path.insert(0, _DynamoFinder())
    else:
        _prepare()


def _prepare() -> None:
    try:
        from nkcore.interop._torch import substitutes

        substitutes.install()
    except (AttributeError, ImportError, TypeError) as error:  # Optimizers import Dynamo too.
        message = f"nkcore does not know this PyTorch ({error}); launch outside torch.compile"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class _DynamoFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _DYNAMO:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _DynamoLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _DynamoLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _prepare()
