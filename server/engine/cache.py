"""Gives sequences their KV blocks, and shares blocks between sequences that begin alike.

A full block is shared as it is. A partly filled one is copied for the sequence that goes on to write in it.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from ...backends import CacheGroup, Limits
from .blocks import NO_BLOCK, BlockPool
from .holds import Hold
from .observers import Observers
from .sequence import Sequence, Shortage
from .states import States


class _Group:
    """One cache group's pool, and which of a sequence's blocks its layers attend to."""

    def __init__(self, group: CacheGroup, block_size: int) -> None:
        self.pool = BlockPool(group.blocks)
        self._window = group.window
        self._block_size = block_size
        self._sink_blocks = -(-group.sinks // block_size)

    def behind(self, position: int) -> range:
        """The blocks that no token at `position` or later attends to."""
        first_visible = max(position - self._window + 1, 0) // self._block_size if self._window else 0
        return range(self._sink_blocks, max(first_visible, self._sink_blocks))

    def resumable(self, digests: list[bytes]) -> Iterator[int]:
        """Each count of leading blocks that can be skipped, because all that is visible after them is cached."""
        run_start = 0  # where the latest unbroken run of cached blocks begins
        for count, block in enumerate(self.pool.find_all(digests), 1):
            if block == NO_BLOCK:
                if count <= self._sink_blocks or not self._window:
                    return  # every later token sees this block
                run_start = count
            elif not run_start or run_start <= self.behind(count * self._block_size).stop:
                yield count

    def found(self, digests: list[bytes], cached: int) -> "array[int]":
        """The table of a sequence that skips `cached` tokens, whose full blocks have these digests."""
        table = array("i", self.pool.find_all(digests))
        behind = self.behind(cached)
        table[behind.start : behind.stop] = array("i", [NO_BLOCK]) * len(behind)
        return table


class Cache:
    """The KV blocks of every cache group. Groups may differ in size, and a sequence must fit in each.

    With no groups, as for a backend that keeps its own cache, everything fits and nothing is shared. A model with
    recurrent layers has `states` too, and can resume only where they have a snapshot.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._max_chunk = limits.max_num_batched_tokens
        self._groups = [_Group(group, limits.block_size) for group in limits.cache_groups]
        self._shares = bool(self._groups) and not limits.whole_prompts
        self._windowed = any(group.window for group in limits.cache_groups)
        self._copies: list[tuple[int, int, int]] = []
        self.states = States(limits) if limits.states else None
        self.pools = [group.pool for group in self._groups]
        self.observers = Observers([*self.pools, self.states.pool] if self.states else self.pools)
        self.holds: dict[Hold, None] = {}  # oldest first; they all give way before a sequence goes short
        self.claims: dict[Hold, int] = {}  # with their jobs' priorities; they bind only each other, and no sequence

    @property
    def usage(self) -> float:
        """The share of blocks that running sequences hold, in the fullest group."""
        return max((1 - group.pool.free / group.pool.size for group in self._groups), default=0.0)

    def cached_prefix(self, sequence: Sequence) -> int:
        """How many of the sequence's leading tokens need not be computed."""
        size = self._block_size
        digests = self.digests(sequence, range(sequence.skippable // size))
        points = self._resumable(digests)
        edge = next(blocks for blocks in points if not blocks or self._has_state(digests[blocks - 1])) * size
        # A sequence that has output may still find the tail that was left for its prompt.
        for end in (sequence.skippable, min(sequence.skippable, sequence.prompt_length - 1)):
            if end > edge and end % size and end // size in points and self._has_tail(sequence, end):
                return end
        return edge

    def digests(self, sequence: Sequence, blocks: range) -> list[bytes]:
        """The digests of these blocks of a sequence, hashing those that are not known yet.

        A block's digest covers the salt, the adapter, and every token and image up to its end. Those of the prompt's
        blocks are kept with the prompt, for all its choices, and the rest with the sequence.
        """
        if not (blocks and self._shares):
            return []
        size = self._block_size
        shared = sequence.prompt.digests
        own = sequence.digests
        split = sequence.prompt_length // size  # the blocks before this one hold only the prompt
        if (known := len(shared) + len(own)) < blocks.stop:
            parent = (own or shared or [sequence.prompt.root])[-1]
            digests = _chain(parent, sequence, known * size, blocks.stop * size, size)
            in_prompt = max(split - known, 0)
            shared += digests[:in_prompt]
            own += digests[in_prompt:]
        return shared[blocks.start : blocks.stop] + own[max(blocks.start - split, 0) : max(blocks.stop - split, 0)]

    def digests_up_to(self, sequence: Sequence, end: int) -> list[bytes]:
        """The digests of the blocks that hold the first `end` tokens, of which the last may be partly filled."""
        digests = self.digests(sequence, range(end // self._block_size))
        return [*digests, self._tail_digest(sequence, end)] if end % self._block_size else digests

    def behind(self, position: int) -> list[range]:
        """For each group, the blocks that no token at `position` or later attends to."""
        return [group.behind(position) for group in self._groups]

    def completed_by(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """The digests that computing tokens `start` to `end` publishes: of full blocks, then of a shared tail."""
        digests = self.digests(sequence, range(start // self._block_size, end // self._block_size))
        shared = sequence.job.shared_tokens
        if start < shared <= end and shared % self._block_size and self._shares:
            digests.append(self._tail_digest(sequence, shared))
        return digests

    def still_lacks_room(self, sequence: Sequence) -> bool:
        """Whether what made `attach` refuse the sequence still holds. It does not walk the sequence's blocks.

        That ends once enough blocks are free, or once a running sequence holds more of its prefix.
        """
        if (shortage := sequence.shortage) is None or self.holds:
            return False
        pool = self._groups[shortage.group].pool
        shares_more = shortage.unshared is not None and pool.are_held([pool.find(shortage.unshared)]).item()
        return pool.free < shortage.wanted and not shares_more

    def attach(self, sequence: Sequence, cached: int) -> bool:
        """Give a sequence its cached prefix, unless the rest of its tokens would not fit beside the others."""
        return self._attach(sequence, cached) or (self.give_way() and self._attach(sequence, cached))

    def _attach(self, sequence: Sequence, cached: int) -> bool:
        if self.states and not self.states.has_room:
            return False
        whole, rest = divmod(cached, self._block_size)
        digests = self.digests(sequence, range(whole))
        for number, group in enumerate(self._groups):
            if (wanted := self._wanted(group, sequence, cached, digests)) > group.pool.free:
                sequence.shortage = Shortage(number, wanted, self._first_unshared(group, sequence, cached))
                return False
        sequence.shortage = None
        sequence.computed = cached
        sequence.tables = [group.found(digests, cached) for group in self._groups]
        for number, (group, table) in enumerate(zip(self._groups, sequence.tables, strict=True)):
            group.pool.hold(table)
            if rest:
                source = group.pool.find(self._tail_digest(sequence, cached))
                group.pool.hold([source])
                table.append(group.pool.take())
                self._copies.append((number, source, table[whole]))
        if self.states:
            fork = self._resumable(self.digests(sequence, range(sequence.skippable // self._block_size)))[0]
            self.states.attach(sequence, self._digest_at(sequence, cached) if cached else None, fork * self._block_size)
        return True

    def take_copies(self) -> list[tuple[int, int, int]]:
        """Hand over the block copies that must precede the planned step, each as its group, source and target."""
        copies = self._copies
        self._copies = []
        for number, source, _ in copies:
            self._groups[number].pool.release([source])
        return copies

    def grow(self, sequence: Sequence, count: int) -> bool:
        """Make room for `count` tokens after those in flight, in every group or in none."""
        return self._grow(sequence, count) or (self.give_way() and self._grow(sequence, count))

    def _grow(self, sequence: Sequence, count: int) -> bool:
        if self.states and not self.states.reserve(sequence):
            return False
        end = sequence.computed + sequence.in_flight + count
        if not self._groups or end <= len(sequence.tables[0]) * self._block_size:
            return True
        missing = self._blocks_for(end) - len(sequence.tables[0])
        if any(group.pool.free < missing for group in self._groups):
            return False
        for group, table in zip(self._groups, sequence.tables, strict=True):
            table.extend(group.pool.take() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record progress: publish the blocks it filled, and give back those it left behind a window."""
        before = sequence.computed
        sequence.computed = computed
        if self.states and self.states.commit(sequence):
            self.states.publish(sequence, self._digest_at(sequence, computed))
        size = self._block_size
        if before // size == computed // size and before >= sequence.job.shared_tokens and not self._windowed:
            return  # the usual case in decoding: there is nothing to publish or give back
        digests = self.completed_by(sequence, before, computed)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for index, digest in enumerate(digests, before // size):
                full = index < computed // size
                group.pool.publish(table[index if full else sequence.job.shared_tokens // size], digest, full=full)
            for index in range(group.behind(before).stop, group.behind(computed).stop):
                group.pool.release([table[index]])
                table[index] = NO_BLOCK
        self.observers.published(sequence, range(before // size, computed // size))

    def give_way(self) -> bool:
        """End every hold, if there are any. Their blocks stay cached, and those of the oldest are evicted first."""
        holds = list(self.holds)
        for hold in holds:
            hold.gave_way = True
            hold.release()
        return bool(holds)

    def release(self, sequence: Sequence) -> None:
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.pool.release(table[::-1])  # so that a prefix outlives its continuations
        if self.states:
            self.states.release(sequence)
        sequence.tables = []
        sequence.computed = 0

    def _has_tail(self, sequence: Sequence, end: int) -> bool:
        """Whether the sequence can copy the partly filled block in which its first `end` tokens end."""
        if not self._shares:
            return False
        tail = self._tail_digest(sequence, end)
        if not self._has_state(tail) or any(pool.find(tail) == NO_BLOCK for pool in self.pools):
            return False
        digests = self.digests(sequence, range(end // self._block_size))
        # The copy needs a block beside its source, and a sequence that is short of room must manage without.
        return all(group.pool.free > self._wanted(group, sequence, end, digests) for group in self._groups)

    def _resumable(self, digests: list[bytes]) -> list[int]:
        """The counts of leading blocks after which every group can resume, since each evicts alone. Longest first."""
        points = [{0, *group.resumable(digests)} for group in self._groups]
        return sorted(set.intersection(*points), reverse=True) if points else [0]

    def _has_state(self, digest: bytes) -> bool:
        return self.states is None or self.states.pool.find(digest) != NO_BLOCK

    def _wanted(self, group: _Group, sequence: Sequence, cached: int, digests: list[bytes]) -> int:
        """How many free blocks of a group it takes to compute the rest of the sequence, after `cached` tokens."""
        # A windowed group holds most during the last chunk. One block more allows for where that chunk starts.
        given_back = len(group.behind(max(sequence.length - self._max_chunk - self._block_size, cached)))
        at_once = min(self._blocks_for(sequence.length) - given_back, group.pool.size)
        return at_once - int(group.pool.are_held(group.found(digests, cached)).sum())

    def _first_unshared(self, group: _Group, sequence: Sequence, cached: int) -> bytes | None:
        """The digest of the first block that the sequence needs, could share, and finds held by nobody."""
        digests = self.digests(sequence, range(sequence.skippable // self._block_size))
        unshared = ~group.pool.are_held(group.found(digests, cached))
        behind = group.behind(cached)
        unshared[behind.start : behind.stop] = False
        return digests[unshared.argmax()] if unshared.any() else None

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _digest_at(self, sequence: Sequence, tokens: int) -> bytes:
        """The digest of the block, full or not, in which the first `tokens` of a sequence end."""
        whole, rest = divmod(tokens, self._block_size)
        return self._tail_digest(sequence, tokens) if rest else self.digests(sequence, range(whole - 1, whole))[0]

    def _tail_digest(self, sequence: Sequence, tokens: int) -> bytes:
        """The digest of the partly filled block in which the first `tokens` of a sequence end."""
        whole = tokens // self._block_size
        parent = self.digests(sequence, range(whole - 1, whole))[0] if whole else sequence.prompt.root
        return _chain(parent, sequence, whole * self._block_size, tokens, self._block_size)[0]


def _chain(digest: bytes, sequence: Sequence, start: int, end: int, block_size: int) -> list[bytes]:
    """The digest of each block of tokens `start` to `end`, which follow the block that has `digest`."""
    tokens = sequence.tokens(start, end)
    images: dict[int, bytes] = {}  # by the block in which they begin
    for span in sequence.job.images:
        if start <= span.start < end:
            block, offset = divmod(span.start - start, block_size)
            images[block] = images.get(block, b"") + offset.to_bytes(4, "little") + span.digest
    data = tokens.tobytes()
    width = block_size * tokens.itemsize
    digests = []
    for block, first in enumerate(range(0, len(data), width)):
        if block in images:  # hashed apart, so that no run of token ids can pass for an image
            digest = blake2b(digest + images[block], digest_size=32, person=b"images").digest()
        digest = blake2b(digest + data[first : first + width], digest_size=32).digest()
        digests.append(digest)
    return digests
