"""`cuda.cg.this_grid()`, and its `sync`, which `groups.py` carries out."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, bound_function, signature
from numba.extending import infer_getattr, intrinsic, lower_builtin, models, register_model

from nkcore._compiler import sites
from nkcore._compiler.cpu import collectives
from nkcore._compiler.cpu.protocol import Stop

_SYNC = "nkcore.grid.sync"
_LEFT = "the grid waits here for this thread, which has returned; on a GPU it would wait for ever"


class _GridGroupType(types.Dummy):  # type: ignore[misc]
    pass


register_model(_GridGroupType)(models.OpaqueModel)
_GRID_GROUP = _GridGroupType("GridGroup")


def _this_grid(context: Any) -> tuple[Any, Any]:
    return _GRID_GROUP(), lambda context, *_: context.get_dummy_value()


@infer_getattr
class _GridGroupMethods(AttributeTemplate):  # type: ignore[misc]
    key = _GridGroupType

    def _sync(self, group: Any, arguments: Any, named: Any) -> Any:
        return None if arguments or named else signature(types.int32)

    resolve_sync = bound_function(_SYNC)(_sync)


def _lower_sync(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Each thread leaves the scheduler the site at which to report a block that is missing."""
    site = ir.IntType(64)(builder.lowering.site(sites.MISSING, _LEFT))
    collectives.stop(builder, Stop.GRID_BARRIER, "cg.this_grid().sync", value=site)
    return context.get_constant(types.int32, 0)


lower_builtin(_SYNC, _GridGroupType)(_lower_sync)
this_grid = intrinsic(_this_grid)
