"""What an instrumented kernel, the inspector that it calls and the host agree on.

The host makes every table as untouched memory, and keeps its address in the `STATE`, which lies
just before the launch's report.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nkcore._compiler import sites

INSPECTOR = "nkcore_inspect"  # void (report, event, a, b, c, d)
CHECK, EXPLAIN = "check", "explain"


class Traits(NamedTuple):
    """Of an instrumented kernel."""

    local_bytes: int  # for each thread
    has_fences: int
    has_syncwarp: int
    polls: int
    instructions: int  # that are logged


class Notice(IntEnum):
    """Why the inspector is called, and with what."""

    ACCESS = 0  # address, access
    RESUME = 1  # the stop's kind | thread << 8 | its site << 18 | mask << 32, block, its memory
    LOG = 2  # address, access, instruction, a hash of the iterations of the loops round it
    DECLARE = 3  # address, bytes, site
    FENCE = 4  # whether it is for the whole device
    FAIL = 5  # site, the site of the user's line
    RUN = 6  # the kernel's entry, the command
    RETURN = 7  # The thread leaves the kernel early.
    PADDING = 8  # address of a run in an array's first record, its bytes, a record's, the array's


# An access is its kind | site << SITE_AT | flags | size << SIZE_AT. A write may stand for its own
# thread's reads as well, from before the last barrier or since. An atomic adds log2 of its size.
READ, WRITE, WRITE_AND_OLD_READ, WRITE_AND_READ, ATOMIC = range(5)
KIND_MASK, SITE_AT, SITE_MASK, SIZE_AT = 7, 3, (1 << 14) - 1, 20
CHANGED_NOTHING, RESULT_IS_USED, READS_NOTHING = (1 << bit for bit in (17, 18, 19))
# A record of one is its kind and site | thread << THREAD_AT | epoch << EPOCH_AT.
THREAD_AT, EPOCH_AT = 17, 27
PLACE_MASK = (1 << THREAD_AT) - 1

GLOBAL, SHARED, LOCAL, NOWHERE = range(4)
IN_WARP, IN_BLOCK, IN_GRID = range(3)  # how far apart a finding's threads have been
RACE, SAME_VALUE, UNINITIALIZED, SKIPPED_BARRIER = range(4)
NEEDS_FINER_CELLS, NEEDS_MEMORY, LOCAL_IN_RECURSION = range(1, 4)

# Each site that fails has a report of its own. After it come these words.
FAILURE_COUNT, FAILURE_LINE, FAILURE_ORDER, FAILURE_WORDS = range(sites.OUTPUT, sites.OUTPUT + 4)

BUCKETS = 1 << 22
LOG_LENGTH = 1 << 20
CHUNK_BITS = 18  # An explanation copies the arguments in pieces, as they are touched.


def _record(words: str, halves: str = "") -> np.dtype:
    wide, narrow = ([(n, t) for n in names.split()] for names, t in ((words, "i8"), (halves, "i4")))
    return np.dtype(wide + narrow, align=True)


STATE = _record(
    # The launch.
    "report is_check block_count threads local_bytes shared_bytes shared_shift "
    "is_cooperative has_fences has_syncwarp "
    # The arguments' copies: those that are written, then the rest.
    "memory written_bytes constant constant_bytes regions present fetch "
    # The thread that is running. `stamp` is its block's `barrier_time`, as `settled` holds it.
    "block thread me resident locals shared shared_cells initialized turn_time barrier_time stamp "
    # Tables for all blocks that run at once.
    "residents thread_states all_shared_cells all_initialized settled "
    # Order.
    "epoch grid_time grid_barriers turns turn_count nodes node_count last_join "
    "chains chain_count chain_buckets fact_buckets walks walk_root walk_since "
    # Accesses that a cell has no room for.
    "entries entry_count free_entry spare_bytes "
    # Results.
    "error failures failure failed_sites pauses most_pauses accesses findings finding_count "
    "declared declared_count "
    # An explanation's sample.
    "step most_events events blocks_run tallies instructions log logged"
)
# Arguments that overlap, with a cell for each `1 << shift` of their bytes.
REGION = _record("start end shift cells")
# Cells for single bytes follow a word that says how many bits a kind and a site take.
BYTE_CELL = np.dtype([("low", "u4"), ("high", "i2")])
RESIDENT = _record("barriers grid_barriers barrier_time")
# The first five are nodes; see `order.py`.
THREAD = _record(
    "barriers last_barrier last_write last_cell last_record observed observed_time",
    "known seen seen_in_block released released_in_block is_let_through has_failed last_entry",
)
TURN = _record("time block")
NODE = _record("time block walk", "left right next warp lanes depth skip listings")
CHAIN = _record("address scope", "node next")
FACT_BUCKET = _record("walk first")
ENTRY = _record("record", "next peer")
FINDING = _record("key count last_access reach space offset block record other_block other_record")
DECLARED = _record("site space offset")
TALLY = _record("lanes level kept access")
EVENT = _record("request address", "instruction space lane")
