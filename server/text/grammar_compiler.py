"""Compiles grammars within a budget of time and memory, so that a costly one delays only other costly ones."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import blake2b

from llguidance import LLTokenizer

from ...backends.worker import Worker, check_interrupt
from ...sampling import Grammar, InvalidParameterError
from ..budget import Budget
from . import grammar_trial
from .grammar_trial import Trials, Verdict, compile_grammar
from .grammars import GrammarSource
from .tokenizer import Tokenizer

QUICK_SECONDS = 0.1  # ordinary schemas take a few milliseconds
MAX_SECONDS = 20.0  # one of 5,000 properties takes about five
UNCOUNTED_BYTES = 4 * 2**20  # a grammar this small never waits for room
BUDGET_BYTES = 128 * 2**20
_REMEMBERED = 4096


class GrammarCompiler:
    """A new grammar gets a quick trial and, if that is not enough, a long one. Then it is compiled for real."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None
        self._obstacle = "no vocabulary has been loaded"
        self._quick_trials = Trials(QUICK_SECONDS)
        self._long_trials = Trials(MAX_SECONDS)
        self._known_quick: OrderedDict[bytes, Verdict] = OrderedDict()  # by digest, least recently used first
        self._memory = Budget(BUDGET_BYTES)

        stack_bytes = 2 * grammar_trial.STACK_BYTES  # an overflow would kill the server
        self._for_known = Worker("slotserve-grammar", stack_bytes=stack_bytes)
        self._for_new = Worker("slotserve-new-grammar")
        self._for_costly = Worker("slotserve-costly-grammar", stack_bytes=stack_bytes)

    def load_vocabulary(self, vocab_size: int, end_ids: frozenset[int]) -> None:
        """It holds the GIL for up to seconds, so it belongs to start-up. Without it, every grammar is refused."""
        if not end_ids:
            self._obstacle = "it needs an end token, and this model's files name none"
            return
        inner = self._tokenizer.inner
        try:
            size = max(vocab_size, inner.get_vocab_size())
            self._vocabulary = LLTokenizer(inner.to_str(), n_vocab=size, eos_token=min(end_ids))
        except ValueError as error:
            self._obstacle = str(error)

    def special_id(self, marker: str) -> int | None:
        """The id of a token that no text in a grammar can match."""
        token: int | None = self._tokenizer.inner.token_to_id(marker)
        return token if token is not None and self._vocabulary and self._vocabulary.is_special_token(token) else None

    @asynccontextmanager
    async def compiled(self, source: GrammarSource) -> AsyncIterator[Grammar]:
        """The grammar, for as long as a request runs. Cancelling the entry ends a trial that is running.

        No two requests share one: its copies share a lexer, and all fail once that has grown too large.
        """
        if (vocabulary := self._vocabulary) is None:
            raise _unenforceable(source, self._obstacle)
        verdict, worker = await self._quick_verdict(source), self._for_known
        if not verdict.finished:
            worker = self._for_costly
            verdict = await worker.run(lambda: _tried(self._long_trials, source))
        if not verdict.finished:
            raise InvalidParameterError(
                source.field,
                f"{source.field} is too costly to enforce: compiling it takes more than {MAX_SECONDS:g} s "
                f"or {grammar_trial.MEMORY_BYTES // 2**20} MiB",
            )
        size = verdict.size if verdict.size > UNCOUNTED_BYTES else 0
        if size:
            await self._memory.take(size)
        try:
            yield await worker.run(lambda: _compile(source, vocabulary))
        finally:
            self._memory.free(size)

    async def close(self) -> None:
        """End the trials' processes. Call it once no request is left."""
        closing = [self._for_new.run(self._quick_trials.close), self._for_costly.run(self._long_trials.close)]
        for worker in (self._for_known, self._for_new, self._for_costly):
            worker.stop()
        await asyncio.wait(closing, timeout=1)

    async def _quick_verdict(self, source: GrammarSource) -> Verdict:
        if source.is_fixed:
            return Verdict(True)
        digest = blake2b(f"{source.kind} {source.text}".encode()).digest()
        verdict = self._known_quick.pop(digest, None)
        verdict = verdict or await self._for_new.run(lambda: _tried(self._quick_trials, source))
        if verdict.finished:
            self._known_quick[digest] = verdict
        if len(self._known_quick) > _REMEMBERED:
            self._known_quick.popitem(last=False)
        return verdict


def _compile(source: GrammarSource, vocabulary: LLTokenizer) -> Grammar:
    try:
        return Grammar(source.kind, source.text, compile_grammar(source.kind, source.text, vocabulary))
    except ValueError as error:
        raise _unenforceable(source, str(error)) from None


def _tried(trials: Trials, source: GrammarSource) -> Verdict:
    verdict = trials.run(source.kind, source.without_token_ids, check_interrupt)
    if verdict.problem:
        raise _unenforceable(source, verdict.problem)
    return verdict


def _unenforceable(source: GrammarSource, problem: str) -> InvalidParameterError:
    problem = re.split(r"<backtrace>|[Ss]tack backtrace:|<state>", problem[:2000])[0]
    return InvalidParameterError(source.field, f"{source.field} cannot be enforced: {' '.join(problem.split())[:400]}")
