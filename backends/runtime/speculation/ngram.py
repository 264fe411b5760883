from ...batch import Batch
from .proposer import DraftWriter, Proposer

_MATCH_LENGTHS = (2, 3, 5, 8)  # a longer match wins, and each can only exist where the shorter ones do
_TOKEN_BYTES = 4


class NgramLookup(Proposer):
    """Proposes what followed the last time that the text ended as it does now."""

    def propose(self, batch: Batch, counts: dict[int, int], writer: DraftWriter) -> dict[int, list[int]]:
        drafts = {}
        for sequence, count in counts.items():
            slot = batch.slots.item(sequence)
            tokens = writer.slots.token_ids[slot, : writer.slots.length.item(slot)]
            if start := _after_best_match(tokens.tobytes()):
                following = tokens[start : start + count].tolist()
                drafts[sequence] = (following * count)[:count]  # a match near the end means that the text is looping
        return drafts


def _after_best_match(text: bytes) -> int:
    """The index of the token after the latest, longest earlier copy of the text's ending, or 0 if there is none.

    The tokens are searched as bytes, which is fast, so a match that does not begin at a token's edge is passed over.
    """
    best = 0
    end = len(text) - _TOKEN_BYTES
    for length in _MATCH_LENGTHS:
        ending = text[-length * _TOKEN_BYTES :]
        found = text.rfind(ending, 0, end)
        while found > 0 and found % _TOKEN_BYTES:
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found < 0:
            break
        end = found + len(ending)
        best = end // _TOKEN_BYTES
    return best
