"""Holds the Triton kernels that manage the cache of experts on the device, so that no call waits for the host.

A call *claims* a slot for each expert that it needs, *copies* the missing experts in, runs its matmuls, and *releases*
the slots. A claimed slot is never evicted, and a slot that is being filled is never a hit. So calls on other streams,
and replays of CUDA graphs, may come between those steps.

The pool's state is in these tensors. An expert's `number` is `layer * EXPERTS + expert`.

    slot_of[number]     where the expert was last put. It is still there only if `owner` agrees
    scores[number]      how often the expert has been chosen, with earlier calls of its layer counting less
    owner[slot]         the number of the expert in the slot, EMPTY, or `FILLING - number` while it is copied in
    slot_scores[slot]   the owner's score, or -1. The slot with the lowest is evicted
    readers[slot]       how many running calls have claimed the slot
    gate[0]             the slots that running calls may have claimed, plus LOCK for each claim under way

A call's own `scratch` tensor has rows of `EXPERTS + 1` entries: the slot that the matmuls read for each expert, the
claimed slots or -1, and then lists of copies. A list has its length, and then `source * 2**32 + target` for each copy.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

EMPTY, FILLING = tl.constexpr(-1), tl.constexpr(-2)
LOCK = tl.constexpr(2**32)
MAX_TRIES = tl.constexpr(2**25)  # about half a minute


@triton.jit
def _follow_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _lock(gate: tl.tensor, wanted: tl.tensor, SLOTS: tl.constexpr) -> None:
    """Wait until no other claim is under way and `wanted` slots are sure to be free, and reserve them."""
    tries = 0
    while tl.atomic_add(gate, wanted + LOCK, sem="acquire") + wanted > SLOTS:
        tl.atomic_add(gate, -wanted - LOCK, sem="relaxed")
        tries += 1
        tl.device_assert(tries < MAX_TRIES, "moe-compiler: the cache of experts is too small for two calls at once")


@triton.jit
def _unlock(gate: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(gate, -tl.cast(LOCK, tl.int64), sem="release")


@triton.jit
def _list_copies(copies: tl.tensor, is_listed: tl.tensor, source: tl.tensor, target: tl.tensor) -> None:
    listed = is_listed.to(tl.int32)
    tl.store(copies, tl.sum(listed))
    tl.store(copies + tl.cumsum(listed, 0), (source.to(tl.int64) << 32) + target, is_listed)


@triton.jit(
    do_not_specialize=["pairs", "layer"],
    do_not_specialize_on_alignment=["ids"],
    debug=True,  # for the assertion
)
def claim_chosen(
    ids: tl.tensor,
    pairs: tl.tensor,
    layer: tl.tensor,
    scratch: tl.tensor,
    slot_of: tl.tensor,
    scores: tl.tensor,
    owner: tl.tensor,
    slot_scores: tl.tensor,
    readers: tl.tensor,
    gate: tl.tensor,
    counts: tl.tensor,
    DECAY: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Claim a slot for each expert that `ids` names, evicting others if need be, and list the copies from the host."""
    _follow_previous_kernel(DEPENDENT_LAUNCH)
    pair, expert = tl.arange(0, BLOCK_PAIRS), tl.arange(0, BLOCK_EXPERTS)
    exists, number = expert < EXPERTS, layer * EXPERTS + expert
    chosen = tl.load(ids + pair, pair < pairs, other=0).to(tl.int64)
    _lock(gate, tl.minimum(pairs, EXPERTS).to(tl.int64), SLOTS)
    slot = tl.load(slot_of + number, exists, other=0, volatile=True)
    score = tl.load(scores + number, exists, other=0.0, volatile=True)
    found = tl.load(owner + slot, volatile=True)
    is_routed = (pair < pairs) & (chosen >= 0) & (chosen < EXPERTS)
    is_wanted = tl.histogram(tl.where(is_routed, chosen, 0).to(tl.int32), BLOCK_EXPERTS, mask=is_routed) > 0
    is_cached = exists & (found == number)
    is_hit, is_miss = is_wanted & is_cached, is_wanted & ~is_cached
    score = score * DECAY + is_wanted.to(tl.float32)
    tl.debug_barrier()  # all threads have read what is written next
    tl.store(scores + number, score, exists)
    tl.store(slot_scores + slot, score, is_cached)
    tl.atomic_add(readers + slot, 1, is_hit, sem="relaxed")

    misses = tl.sum(is_miss.to(tl.int32))
    if misses > 0:
        # If another call is still copying a missed expert in, its slot is given up for the one that is claimed here.
        tl.store(slot_scores + slot, -1.0, is_miss & (found == -number + FILLING))
        tl.debug_barrier()
        every = tl.arange(0, BLOCK_SLOTS)
        is_free = tl.load(readers + every, every < SLOTS, other=1, volatile=True) == 0
        worth = tl.where(is_free, tl.load(slot_scores + every, every < SLOTS, volatile=True), float("inf"))
        turn = tl.cumsum(is_miss.to(tl.int32), 0) - 1
        for miss in range(misses):
            victim = tl.argmin(worth, 0).to(tl.int32)
            worth = tl.where(every == victim, float("inf"), worth)
            slot = tl.where(is_miss & (turn == miss), victim, slot)
        tl.store(slot_of + number, slot, is_miss)
        tl.store(owner + slot, -number + FILLING, is_miss)
        tl.store(slot_scores + slot, score, is_miss)
        tl.atomic_add(readers + slot, 1, is_miss, sem="relaxed")
        _list_copies(scratch + 2 * (EXPERTS + 1), is_miss, expert, slot)
        tl.atomic_add(counts + 2 * layer + 1, misses.to(tl.int64), sem="relaxed")
    else:
        tl.store(scratch + 2 * (EXPERTS + 1), 0)
    tl.store(scratch + expert, slot, exists)
    tl.store(scratch + (EXPERTS + 1) + expert, tl.where(is_wanted, slot, -1), exists)
    tl.atomic_add(counts + 2 * layer, tl.sum(is_hit.to(tl.int64)), sem="relaxed")
    _unlock(gate)


@triton.jit(do_not_specialize=["layer"], debug=True)
def claim_layer(
    layer: tl.tensor,
    scratch: tl.tensor,
    slot_of: tl.tensor,
    scores: tl.tensor,
    owner: tl.tensor,
    slot_scores: tl.tensor,
    readers: tl.tensor,
    gate: tl.tensor,
    LAYERS: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Claim a layer's cached experts, and its even share of the empty slots, and evict nothing.

    It lists three sets of copies: from the cache to a buffer, from the host to that buffer, and from there to the
    slots that were empty.
    """
    _follow_previous_kernel(DEPENDENT_LAUNCH)
    expert = tl.arange(0, BLOCK_EXPERTS)
    exists, number, spare = expert < EXPERTS, layer * EXPERTS + expert, expert * LAYERS + layer
    _lock(gate, tl.cast(min(EXPERTS, SLOTS), tl.int64), SLOTS)
    slot = tl.load(slot_of + number, exists, other=0, volatile=True)
    score = tl.load(scores + number, exists, other=0.0, volatile=True)
    found = tl.load(owner + slot, volatile=True)
    is_cached = exists & (found == number)
    may_stay = exists & ~is_cached & (found != -number + FILLING) & (spare < SLOTS)
    stays = may_stay & (tl.load(owner + spare, may_stay, other=0, volatile=True) == EMPTY)
    slot = tl.where(stays, spare, slot)
    tl.debug_barrier()  # all threads have read what is written next
    tl.store(slot_of + number, slot, stays)
    tl.store(owner + slot, -number + FILLING, stays)
    tl.store(slot_scores + slot, score, stays)
    tl.atomic_add(readers + slot, 1, is_cached | stays, sem="relaxed")
    tl.store(scratch + (EXPERTS + 1) + expert, tl.where(is_cached | stays, slot, -1), exists)
    _list_copies(scratch + 2 * (EXPERTS + 1), is_cached, slot, expert)
    _list_copies(scratch + 3 * (EXPERTS + 1), exists & ~is_cached, expert, expert)
    _list_copies(scratch + 4 * (EXPERTS + 1), stays, expert, slot)
    _unlock(gate)


@triton.jit(do_not_specialize=["reserved", "layer"])
def release(
    reserved: tl.tensor,
    layer: tl.tensor,
    scratch: tl.tensor,
    owner: tl.tensor,
    readers: tl.tensor,
    gate: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Mark a call's slots as filled, and let other calls evict them. `reserved` is what its claim added to `gate`."""
    _follow_previous_kernel(DEPENDENT_LAUNCH)
    expert = tl.arange(0, BLOCK_EXPERTS)
    slot = tl.load(scratch + (EXPERTS + 1) + expert, expert < EXPERTS, other=-1)
    tl.store(owner + slot, layer * EXPERTS + expert, slot >= 0)
    tl.debug_barrier()
    tl.atomic_add(readers + slot, -1, slot >= 0, sem="release")
    tl.debug_barrier()
    tl.atomic_add(gate, -reserved.to(tl.int64), sem="release")


@triton.jit(do_not_specialize=["first"])
def copy_experts(
    source: tl.tensor,
    source_parts: tl.tensor,
    target: tl.tensor,
    target_parts: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Carry out the list of copies that starts at `scratch[first]`. The grid's second axis counts the operands.

    `source` and `target` are bytes, and either may be pinned host memory. The tables of their parts have a start, a
    stride and a size for each operand, in units of `UNIT` bytes.
    """
    from_part, to_part = source_parts + 3 * tl.program_id(1), target_parts + 3 * tl.program_id(1)
    from_start, from_stride, size = tl.load(from_part), tl.load(from_part + 1), tl.load(from_part + 2) * UNIT
    to_start, to_stride = tl.load(to_part), tl.load(to_part + 1)
    blocks = tl.cdiv(size, BLOCK).to(tl.int32)
    _follow_previous_kernel(DEPENDENT_LAUNCH)
    for job in range(tl.program_id(0), tl.load(scratch + first).to(tl.int32) * blocks, tl.num_programs(0)):
        entry = tl.load(scratch + first + 1 + job // blocks)
        at = (job % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        block = tl.load(source + (from_start + (entry >> 32) * from_stride) * UNIT + at, at < size)
        tl.store(target + (to_start + (entry & 0x7FFFFFFF) * to_stride) * UNIT + at, block, at < size)
