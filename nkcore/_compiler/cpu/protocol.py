"""What a kernel that was cut into regions and the scheduler that runs them agree on."""

from enum import IntEnum

from nkcore._backends import WARP as WARP

GEOMETRY_AT = 16  # in a command; the engine adds the number of cores as an eighth word


class Stop(IntEnum):
    """Why a thread stopped, and so what must happen before it goes on."""

    DONE = 0
    START = 1
    LOOP = 2  # the top of a grid-stride loop, which a block's threads go round together
    REJOIN = 3  # just after one
    PAUSE = 4  # It is polling, so others must have a turn.
    BARRIER = 5
    BARRIER_COUNT = 6
    BARRIER_AND = 7
    BARRIER_OR = 8
    GRID_BARRIER = 9
    ACTIVE_MASK = 10
    SYNC_WARP = 11
    SHUFFLE = 12
    SHUFFLE_UP = 13
    SHUFFLE_DOWN = 14
    SHUFFLE_XOR = 15
    BALLOT = 16
    ALL = 17
    ANY = 18
    EQUAL = 19
    MATCH_ANY = 20
    MATCH_ALL = 21


# A thread's state numbers the place where it stopped. Each state has a row in the kernel's table.
DONE, START, MIXED = 0, 1, -1
REGION, KIND, SITE, ROW = range(4)

HEADER_BYTES = 256  # before a block's frames; a multiple of every alignment

# What threads keep between regions lies in columns, so that a loop over threads can be vectorised.
# Columns are a little longer than a block, or they would all compete for the same cache sets.
COLUMN = 1024 + 64
STATES, MASKS, LANES, READY = (4 * COLUMN * n for n in range(4))  # 32 bits for each thread
VALUES, RESULTS, SAVED = (8 * COLUMN * n for n in range(2, 5))  # 64 bits; then the kernel's own
