"""The inspector's records, by their table's address and their number."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np import numpy_support

from nkcore._compiler import inspected, sites
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.raw import words_at

_ENTRY_BYTES, _NODE_BYTES = inspected.ENTRY.itemsize, inspected.NODE.itemsize
_CHAIN_BYTES, _TURN_BYTES = inspected.CHAIN.itemsize, inspected.TURN.itemsize


def _table_of(dtype: Any) -> Any:
    kind = numpy_support.from_dtype(dtype)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.mul(values[1], ir.IntType(64)(dtype.itemsize))
        return builder.inttoptr(builder.add(values[0], offset), context.get_value_type(kind))

    return intrinsic(lambda _, table, number: (kind(types.int64, types.int64), codegen))


byte_cell_at = _table_of(inspected.BYTE_CELL)
chain_at = _table_of(inspected.CHAIN)
declared_at = _table_of(inspected.DECLARED)
entry_at = _table_of(inspected.ENTRY)
event_at = _table_of(inspected.EVENT)
fact_bucket_at = _table_of(inspected.FACT_BUCKET)
finding_at = _table_of(inspected.FINDING)
node_at = _table_of(inspected.NODE)
region_at = _table_of(inspected.REGION)
resident_at = _table_of(inspected.RESIDENT)
state_at = _table_of(inspected.STATE)
tally_at = _table_of(inspected.TALLY)
thread_at = _table_of(inspected.THREAD)
turn_at = _table_of(inspected.TURN)


@jit
def give_up(s: Any, error: int) -> None:
    s.error = s.error or error
    words_at(s.report)[sites.STOP] = 1


@jit
def has_room(s: Any) -> Any:
    """Each table is longer than `spare_bytes`, by more than one call can add."""
    used = s.entry_count * _ENTRY_BYTES + s.node_count * _NODE_BYTES
    if used + s.chain_count * _CHAIN_BYTES + s.turn_count * _TURN_BYTES > s.spare_bytes:
        give_up(s, inspected.NEEDS_MEMORY)
    return not s.error
