"""Whether an earlier access happens before what the running thread does now.

The epoch counts every barrier, fence and change of block. A block's and the grid's last barrier
settle most questions by their epochs alone. The rest go to a graph, which grows by a node or two at
each `syncwarp`, fence and atomic, where vector clocks would grow with the grid. A node stands for
all that its two parents do, and may add a fact: that some lanes' accesses before its time are over.
Its `left` parent has the longer path behind it, and `skip` leads further down that path.

A thread has five nodes. `known` happens before it. A fence turns that into what its atomics publish
from then on (`released`), and adds to it what they have read (`seen`). A block's fence has only the
`_in_block` pair. CUDA's fences are sequentially consistent, so a barrier shares all five.

An atomic that reads a result also learns that the earlier atomics at its address are over. That
fact has the address's complement in place of a block. It too waits for a fence, though a GPU needs
none, or whichever thread happened to run last could read a counter unreported.
"""

from typing import Any

from numba import types

from nkcore._compiler import inspected
from nkcore._compiler.cpu.inspection.tables import (
    chain_at,
    fact_bucket_at,
    node_at,
    thread_at,
    turn_at,
)
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import WARP
from nkcore._compiler.cpu.raw import halves_at
from nkcore._compiler.inspected import BUCKETS, EPOCH_AT, THREAD_AT

EVERY_WARP = _WHOLE_DEVICE = -1
_NEARBY, _SHORT_LISTINGS = 256, 8
_THREAD_BYTES, _NODES_AT = inspected.THREAD.itemsize, inspected.THREAD.fields["known"][1]  # type: ignore[index]


@jit
def thread_of(record: int) -> Any:
    return record >> THREAD_AT & 1023


@jit
def block_of(s: Any, record: int) -> Any:
    epoch, low, high = record >> EPOCH_AT, 0, s.turn_count
    if epoch >= s.turn_time:
        return s.block
    while high - low > 1:
        middle = (low + high) >> 1
        if turn_at(s.turns, middle).time <= epoch:
            low = middle
        else:
            high = middle
    return turn_at(s.turns, low).block


@jit
def is_in_block(s: Any, record: int) -> Any:
    if record >> EPOCH_AT >= s.turn_time:
        return True
    return s.is_cooperative != 0 and block_of(s, record) == s.block


@jit
def _new_node(s: Any, left: int, right: int, time: int, warp: int, lanes: int) -> Any:
    if node_at(s.nodes, left).depth < node_at(s.nodes, right).depth:
        left, right = right, left
    s.node_count += 1
    node = node_at(s.nodes, s.node_count)
    node.left, node.right, node.time = left, right, time
    node.block, node.warp, node.lanes = s.block, warp, lanes
    parent = node_at(s.nodes, left)
    skipped = node_at(s.nodes, parent.skip)
    # Two skips of one length make a longer one, so any node of a path is a logarithm away.
    is_pair = parent.depth - skipped.depth == skipped.depth - node_at(s.nodes, skipped.skip).depth
    node.depth, node.skip, node.listings = parent.depth + 1, skipped.skip if is_pair else left, 0
    return s.node_count


@jit
def _join(s: Any, one: int, other: int) -> Any:
    older, newer = types.int64(min(one, other)), types.int64(max(one, other))
    node, last = node_at(s.nodes, newer), node_at(s.nodes, s.last_join)
    if older == 0 or older == newer or node.left == older or node.right == older:
        return newer
    if min(last.left, last.right) != older or max(last.left, last.right) != newer:
        time = max(node.time, node_at(s.nodes, older).time)
        s.last_join = _new_node(s, older, newer, time, 0, 0)
    return s.last_join


@jit
def _file_observation(s: Any, me: Any) -> None:
    """Not done at once, or each turn of a polling loop would add a node."""
    if me.observed:
        fact = _new_node(s, 0, 0, me.observed_time, EVERY_WARP, -1)
        node_at(s.nodes, fact).block, me.observed = ~me.observed, 0
        me.seen_in_block = _join(s, me.seen_in_block, fact)


@jit
def meet(s: Any, warp: int, lanes: int) -> None:
    """These threads have all arrived, and none has gone on."""
    first = max(warp, 0) * WARP
    end = s.threads if warp == EVERY_WARP else min(first + WARP, s.threads)
    table = s.me - s.thread * _THREAD_BYTES + _NODES_AT
    for thread in range(first, end if s.has_fences else first):
        _file_observation(s, thread_at(s.me, thread - s.thread))
    for field in range(5 if s.has_fences else 1):
        shared = 0
        for thread in range(first, end):
            if lanes >> thread % WARP & 1:
                shared = _join(s, shared, halves_at(table + thread * _THREAD_BYTES)[field])
        if field == 0:
            shared = _new_node(s, shared, 0, s.epoch, warp, lanes)
        for thread in range(first, end):
            if lanes >> thread % WARP & 1:
                halves_at(table + thread * _THREAD_BYTES)[field] = shared


@jit
def fence(s: Any, is_for_device: int) -> None:
    me = thread_at(s.me, 0)
    _file_observation(s, me)
    me.known = _join(s, me.known, me.seen_in_block)
    if is_for_device:
        me.known = _join(s, me.known, me.seen)
    s.epoch += 1
    warp, lane = s.thread // WARP, s.thread % WARP
    me.released_in_block = _new_node(s, me.known, 0, s.epoch, warp, 1 << lane)
    if is_for_device:
        me.released = me.released_in_block


@jit
def _exchange(s: Any, address: int, scope: int, released: int) -> Any:
    """Add to what has been published at an address, and return what was there."""
    bucket = halves_at(s.chain_buckets + 4 * ((address // 4 + scope * 7919) & BUCKETS - 1))
    number = types.int64(bucket[0])
    while number:
        chain = chain_at(s.chains, number)
        if chain.address == address and chain.scope == scope:
            found = types.int64(chain.node)
            chain.node = _join(s, found, released)
            return found
        number = chain.next
    if released:
        s.chain_count += 1
        chain = chain_at(s.chains, s.chain_count)
        chain.address, chain.scope, chain.node, chain.next = address, scope, released, bucket[0]
        bucket[0] = s.chain_count
    return 0


@jit
def atomic(s: Any, address: int, access: int, is_global: bool) -> None:
    """A thread that ignores the old value cannot know whom it came after."""
    me, publishes = thread_at(s.me, 0), not access & inspected.CHANGED_NOTHING
    in_block = _exchange(s, address, s.block, me.released_in_block * publishes)
    anywhere = _exchange(s, address, _WHOLE_DEVICE, me.released * publishes) if is_global else 0
    if access & inspected.RESULT_IS_USED:
        me.seen_in_block = _join(s, me.seen_in_block, in_block)
        me.seen = _join(s, me.seen, anywhere)
        if me.observed != address:
            _file_observation(s, me)
        s.epoch += 1
        me.observed, me.observed_time = address, s.epoch


@jit
def _covers(node: Any, block: int, record: int) -> Any:
    thread = thread_of(record)
    is_in_warp = node.warp == EVERY_WARP or node.warp == thread // WARP
    has_lane = is_in_warp and node.lanes >> thread % WARP & 1 != 0
    return has_lane and node.block == block and node.time > record >> EPOCH_AT


@jit
def _visit_after(s: Any, number: int, before: int) -> Any:
    """Returns whichever then comes later. A walk's list starts at node zero."""
    node = node_at(s.nodes, number)
    if node.time <= s.walk_since or node.walk == s.walks:
        return before
    node.walk, node.next = s.walks, node_at(s.nodes, before).next
    node_at(s.nodes, before).next = number
    return types.int64(number)


@jit
def _start_walk(s: Any, root: int, since: int) -> Any:
    """With a few nodes of the root's longest path, the oldest first. Returns that one."""
    s.walks, s.walk_root, s.walk_since = s.walks + 1, 0, since
    number, node_at(s.nodes, 0).next = root, 0
    while _visit_after(s, number, 0):
        node = node_at(s.nodes, number)
        number = types.int64(node.skip if node_at(s.nodes, node.skip).time > since else node.left)
    return types.int64(node_at(s.nodes, 0).next)


@jit
def _is_nearby(s: Any, root: int, block: int, record: int) -> Any:
    """A fact is mostly close to the root, or to where its longest path passes the record."""
    number, last = _start_walk(s, root, record >> EPOCH_AT), root
    for _ in range(_NEARBY):
        node = node_at(s.nodes, number)
        if not number or _covers(node, block, record):
            return number != 0
        last = _visit_after(s, node.right, _visit_after(s, node.left, last))
        number = types.int64(node.next)
    return False


@jit
def _file_fact(s: Any, number: int) -> None:
    node = node_at(s.nodes, number)
    bucket = fact_bucket_at(s.fact_buckets, node.block & BUCKETS - 1)
    node.next = bucket.first if bucket.walk == s.walks else 0
    first = node_at(s.nodes, node.next)
    is_alike = first.block == node.block and first.warp == node.warp and first.lanes == node.lanes
    if not is_alike or first.time < node.time:  # Or a lock's list would have all who took it.
        bucket.walk, bucket.first = s.walks, number


@jit
def _list_facts(s: Any, root: int, since: int, block: int, record: int) -> Any:
    """File by block those that are later than `since`, or return early if one covers the record.

    A root that is often asked gets the whole list, which then serves for all its questions.
    """
    number, asked = _start_walk(s, root, since), node_at(s.nodes, root)
    asked.listings += 1
    while number:
        node = node_at(s.nodes, number)
        if asked.listings <= _SHORT_LISTINGS and _covers(node, block, record):
            return True
        _visit_after(s, node.right, _visit_after(s, node.left, number))
        following = types.int64(node.next)
        if node.lanes:
            _file_fact(s, number)
        number = following
    s.walk_root = root
    return False


@jit
def _is_known(s: Any, block: int, record: int, must_be_sure: bool) -> Any:
    epoch, root = record >> EPOCH_AT, types.int64(thread_at(s.me, 0).known)
    if _covers(node_at(s.nodes, root), block, record):
        return True
    is_listed = root == s.walk_root
    if not is_listed and _is_nearby(s, root, block, record):
        return True
    if not is_listed or epoch < s.walk_since:
        if not must_be_sure:
            return False
        # Asked again, it goes back twice as far, so that it seldom starts anew.
        since = max(2 * epoch - s.epoch, 0) if is_listed else epoch
        if _list_facts(s, root, since, block, record):
            return True
    bucket = fact_bucket_at(s.fact_buckets, block & BUCKETS - 1)
    number = bucket.first if bucket.walk == s.walks else 0
    while number and not _covers(node_at(s.nodes, number), block, record):
        number = node_at(s.nodes, number).next
    return number != 0


@jit
def _knows_of_later(s: Any, record: int) -> Any:
    return node_at(s.nodes, thread_at(s.me, 0).known).time > record >> EPOCH_AT


@jit
def is_ordered(s: Any, record: int, must_be_sure: bool) -> Any:
    """A yes is always right. A sure no takes a walk over all that happened since the record."""
    epoch, thread, is_near = record >> EPOCH_AT, thread_of(record), is_in_block(s, record)
    if epoch < s.grid_time or (is_near and (epoch < s.barrier_time or thread == s.thread)):
        return True
    if not s.has_fences and not (is_near and thread // WARP == s.thread // WARP):
        return False
    return _knows_of_later(s, record) and _is_known(s, block_of(s, record), record, must_be_sure)


@jit
def was_observed(s: Any, record: int, address: int) -> Any:
    """For an atomic at that address."""
    return s.has_fences != 0 and _knows_of_later(s, record) and _is_known(s, ~address, record, True)
