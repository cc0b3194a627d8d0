"""Makes launches operators under `torch.compile`. Only this file is imported without PyTorch.

Nothing here is on the path of an eager launch: Dynamo is told what to trace in its place.
"""

import warnings

from nkcore._base.imports import when_imported


def prepare_for_dynamo() -> None:
    when_imported("torch._dynamo", _prepare)


def _prepare() -> None:
    try:
        from nkcore.interop._torch import substitutes

        substitutes.install()
    except (AttributeError, ImportError, TypeError) as error:  # Optimizers import Dynamo too.
        message = f"nkcore does not know this PyTorch ({error}); launch outside torch.compile"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
