"""Which of a context's tokens a rank holds under context parallelism."""

from typing import Any, NamedTuple


class ContextShare(NamedTuple):
    """Runs of `interleave` tokens go to the ranks in turn. The methods take NumPy's or torch's integers.

    A block holds whole rounds of runs, so they apply to cache entries just as to positions.
    """

    ranks: int = 1
    rank: int = 0
    interleave: int = 1

    def holds(self, positions: Any) -> Any:
        return positions // self.interleave % self.ranks == self.rank

    def count_before(self, positions: Any) -> Any:
        """How many earlier tokens this rank holds. For a token that it holds, that is the token's index here."""
        round_size = self.ranks * self.interleave
        in_last_round = (positions % round_size - self.rank * self.interleave).clip(0, self.interleave)
        return positions // round_size * self.interleave + in_last_round

    def position(self, indices: Any) -> Any:
        """Of the tokens that have these indices on this rank."""
        return (indices // self.interleave * self.ranks + self.rank) * self.interleave + indices % self.interleave


WHOLE = ContextShare()
