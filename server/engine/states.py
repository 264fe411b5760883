"""The recurrent states of a model that has them: one for each running sequence, and snapshots for the prefix cache.

A state cannot be cut back to a shorter prefix, so a prefix can be reused only up to a point where one was kept. None is
ever copied. A step reads one state and writes one, most often the same; a snapshot is a state that its sequence has
read and left behind.
"""

from collections import deque
from dataclasses import dataclass, field

from ...backends import Limits
from .blocks import IDLE_TAILS, NO_BLOCK, BlockPool
from .sequence import Sequence

# Snapshots are left at the last block edge that lies this far before a prompt's end. The far ones serve prompts that
# share a system prompt or a document with it. At 8, a chat's next turn hits even if its template rewrites this ending.
_BEFORE_END = (8192, 1024, 128, 8, 1)
_LEAST_GAIN = 48  # tokens that such a snapshot must save beyond the one before it, since it may cost a step


@dataclass(slots=True)
class _Trail:
    """The states that a running sequence holds."""

    current: int  # after its computed tokens, or `NO_BLOCK` before the first
    snapshots: set[int]  # the positions at which a step must end, and leave its state behind
    rolling: bytes | None = None  # the digest of its latest snapshot beside those
    written: deque[tuple[int, int]] = field(default_factory=deque)  # for each step in flight: its target and its end
    spare: int = NO_BLOCK  # for the next step, if that may not overwrite its source


class States:
    """With no step in flight a sequence needs at most two, which `Limits` promises. So none is preempted for one."""

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.states, idle_tails=min(IDLE_TAILS, limits.states // 2))
        self._block_size = limits.block_size
        self._shares = not limits.whole_prompts
        self._trails: dict[Sequence, _Trail] = {}

    @property
    def has_room(self) -> bool:
        """For one more sequence: for its source, if that is idle, and for its first target."""
        return self.pool.free >= 2

    def attach(self, sequence: Sequence, digest: bytes | None, fork: int) -> None:
        """Start from the snapshot with that digest, if any. Other sequences have had the same first `fork` tokens."""
        start = sequence.computed
        source = NO_BLOCK if digest is None else self.pool.find(digest)
        self.pool.hold([source])
        snapshots = {start}
        if self._shares:
            for distance in _BEFORE_END:
                edge = (sequence.prompt_length - distance) // self._block_size * self._block_size
                if edge - max(snapshots) >= max(distance, _LEAST_GAIN):
                    snapshots.add(edge)
            if fork - start >= _LEAST_GAIN:
                snapshots.add(fork)
            snapshots.add(sequence.job.shared_tokens)
        self._trails[sequence] = _Trail(source, snapshots)

    def reserve(self, sequence: Sequence) -> bool:
        """Take a state for the sequence's next step to write, if it needs one. False if none is free."""
        trail = self._trails[sequence]
        # A grammar's draw may be deferred, and its last token is then run again from the same state.
        keeps_source = sequence.job.grammar or self._is_snapshot(sequence, sequence.computed + sequence.in_flight)
        if trail.spare == NO_BLOCK and keeps_source:
            if not self.pool.free:
                return False
            trail.spare = self.pool.take()
        return True

    def cut(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens a step may take, so as not to pass a point whose state is needed."""
        start = sequence.computed + sequence.in_flight
        stops = [*self._trails[sequence].snapshots, sequence.length - 1 if sequence.job.grammar else 0]
        return min([count, *(stop - start for stop in stops if stop > start)])

    def launch(self, sequence: Sequence, count: int) -> tuple[int, int]:
        """The source and the target of a step that is being launched."""
        trail = self._trails[sequence]
        source = trail.written[-1][0] if trail.written else trail.current
        target = source if trail.spare == NO_BLOCK else trail.spare
        trail.spare = NO_BLOCK
        trail.written.append((target, sequence.computed + sequence.in_flight + count))
        return source, target

    def commit(self, sequence: Sequence) -> bool:
        """Follow the sequence's oldest step in flight, unless that is to be run again. True if it left a snapshot."""
        trail = self._trails[sequence]
        target, end = trail.written.popleft()
        if sequence.deferred:
            self.pool.release([target])
        elif target != trail.current:
            self.pool.release([trail.current])
            trail.current = target
        return self._shares and end == sequence.computed and self._is_snapshot(sequence, end)

    def publish(self, sequence: Sequence, digest: bytes) -> None:
        """Offer the sequence's current state. Of the snapshots that were not planned, only the latest is kept."""
        trail = self._trails[sequence]
        # What is left for a fork is read at once or never, so it counts as a tail, which does not crowd out the rest.
        self.pool.publish(trail.current, digest, full=sequence.computed != sequence.job.shared_tokens)
        if sequence.computed not in trail.snapshots and self.pool.find(digest) == trail.current:
            if trail.rolling is not None:
                self.pool.discard(trail.rolling)
            trail.rolling = digest

    def release(self, sequence: Sequence) -> None:
        trail = self._trails.pop(sequence)
        self.pool.release(list({trail.current, trail.spare, *(target for target, _ in trail.written)}))

    def _is_snapshot(self, sequence: Sequence, position: int) -> bool:
        """Whether the state there must outlast the step that reads it. A step may end at any block edge by chance."""
        return position % self._block_size == 0 or position in self._trails[sequence].snapshots
