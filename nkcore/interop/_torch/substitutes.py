"""What Dynamo traces in place of `kernel[...]`, `kernel.forall(...)` and a launch's call."""

import inspect
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from nkcore._kernel.core import Kernel
from nkcore._kernel.launch import Launch
from nkcore._tuning.tuned import TunedKernel
from nkcore.interop._torch import untraced

_OLDEST = (2, 11)


class DeferredLaunch:
    """A launch whose sizes may be symbols. After a graph break it stands in for the real one."""

    def __init__(self, kernel: Kernel, method: str, config: tuple[Any, ...]) -> None:
        self.kernel, self.method, self.config = kernel, method, config


def _forwarding(name: str) -> Any:
    def method(self: DeferredLaunch, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(self.kernel, self.method)(*self.config), name)(*args, **kwargs)

    untraced.keep_out_of(method)
    return method


def _getitem(self: Kernel, config: Any) -> DeferredLaunch:
    return DeferredLaunch(self, "__getitem__", (config,))


def _forall(
    self: Kernel, n: int, tpb: int = 0, stream: Any = None, sharedmem: int = 0
) -> DeferredLaunch:
    return DeferredLaunch(self, "forall", (n, tpb, stream, sharedmem))


def _call_deferred(self: DeferredLaunch, *args: Any, **kwargs: Any) -> None:
    config = self.config
    if self.method == "forall":
        has_stream = config[2] is not None
    else:
        has_stream = (
            isinstance(config[0], tuple) and len(config[0]) > 2 and config[0][2] is not None
        )
    _launch(self.kernel, self.method, config, has_stream, args, kwargs)


def _call(launch: Launch, /, *args: Any, **kwargs: Any) -> None:
    _launch(launch._kernel, launch, launch._geometry, not launch._follows_library, args, kwargs)


def _call_tuned(tuned: TunedKernel, /, *args: Any, stream: Any = None, **kwargs: Any) -> None:
    _launch(tuned, None, None, stream is not None, args, kwargs)


def _launch(kernel: Any, how: Any, config: Any, has_stream: bool, args: Any, kwargs: Any) -> None:
    comptime(_record)


def _record(context: Any) -> None:
    from nkcore.interop._torch.tracing import record

    record(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())


def install() -> None:
    untraced.keep_out_of_nkcore()
    if torch.__version__ < _OLDEST:  # There a launch is a graph break, like any other call.
        return
    for name in ("__call__", *(name for name in dir(Launch) if not name.startswith("_"))):
        setattr(DeferredLaunch, name, _forwarding(name))
    substitutes: dict[Any, Any] = {
        Kernel.__getitem__: _getitem,
        Kernel.forall: _forall,
        TunedKernel.__call__: _call_tuned,
        vars(DeferredLaunch)["__call__"]: _call_deferred,
        **{
            inspect.getattr_static(kind, "__call__"): _call
            for kind in (Launch, *Launch.__subclasses__())
        },
    }
    for original, substitute in substitutes.items():
        vars(original).pop("_torchdynamo_disable", None)
        original._torchdynamo_inline = substitute
