"""Compiles grammars within a budget of time and memory, so that a costly one delays only other costly ones."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import TypeVar

from llguidance import LLTokenizer

from ...backends.machine.threads import Worker, check_interrupt
from ...sampling import Grammar, InvalidParameterError
from ..budget import Budget
from ..engine import StoppedError
from . import blame, grammar_trial
from .grammar_trial import Trials, Verdict, compile_grammar
from .grammars import GrammarSource
from .lark import styled
from .tokenizer import Tokenizer
from .tools.schemas import Schema

T = TypeVar("T")

QUICK_SECONDS = 0.1  # ordinary schemas take a few milliseconds
MAX_SECONDS = 20.0  # one of 5,000 properties takes about five
UNCOUNTED_BYTES = 4 * 2**20  # a grammar this small never waits for room
BUDGET_BYTES = 128 * 2**20
_REMEMBERED = 4096


class GrammarCompiler:
    """Compiles a request's grammar, after a quick trial in another process and, if that is not enough, a long one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None
        self._obstacle = "no vocabulary has been loaded"
        self._quick_trials = Trials(QUICK_SECONDS)
        self._long_trials = Trials(MAX_SECONDS)
        self._known: OrderedDict[bytes, tuple[Verdict, Worker]] = OrderedDict()  # by digest, least recently used first
        self._memory = Budget(BUDGET_BYTES)
        self._is_closed = False

        stack_bytes = 2 * grammar_trial.STACK_BYTES  # an overflow would kill the server
        self._quick_trial_worker = Worker("slotserve-quick-trial")
        self._long_trial_worker = Worker("slotserve-long-trial")
        self._fixed_compiler = Worker("slotserve-fixed-grammar")
        self._quick_compiler = Worker("slotserve-quick-grammar", stack_bytes=stack_bytes)
        self._long_compiler = Worker("slotserve-long-grammar", stack_bytes=stack_bytes)

    def load_vocabulary(self, vocab_size: int, end_ids: frozenset[int]) -> None:
        """Build llguidance's vocabulary, without which every grammar is refused. It holds the GIL for up to seconds."""
        if not end_ids:
            self._obstacle = "it needs an end token, and this model's files name none"
            return
        try:
            size = max(vocab_size, self._tokenizer.inner.get_vocab_size())
            self._vocabulary = LLTokenizer(self._tokenizer.for_llguidance(), n_vocab=size, eos_token=min(end_ids))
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
        verdict, compiler = await self._judge(source)
        if verdict.problem:
            raise _unenforceable(source, verdict.problem)
        if not verdict.finished:
            raise InvalidParameterError(
                source.field,
                f"{source.field} is too costly to enforce: compiling it takes more than {MAX_SECONDS:g} s "
                f"or {grammar_trial.MEMORY_BYTES // 2**20} MiB",
            )
        with self._memory.claim(verdict.size if verdict.size > UNCOUNTED_BYTES else 0) as claim:
            await claim.granted.wait()
            yield await self._on(compiler, lambda: _compile(source, vocabulary))

    async def close(self) -> None:
        """End the threads and the trials' processes. A grammar that is under way gets `StoppedError`."""
        self._is_closed = True
        closing = [
            self._quick_trial_worker.run(self._quick_trials.close),
            self._long_trial_worker.run(self._long_trials.close),
        ]
        compilers = (self._fixed_compiler, self._quick_compiler, self._long_compiler)
        for worker in (self._quick_trial_worker, self._long_trial_worker, *compilers):
            worker.stop()
        await asyncio.wait(closing, timeout=1)

    async def _on(self, worker: Worker, work: Callable[[], T]) -> T:
        if self._is_closed:  # its thread has ended, so the call would wait for ever
            raise StoppedError("the model has stopped")
        return await worker.run(work)

    async def _judge(self, source: GrammarSource) -> tuple[Verdict, Worker]:
        """How a grammar's trial went, and the thread for grammars of that cost."""
        if source.is_fixed:
            return Verdict(True), self._fixed_compiler
        digest = blake2b(f"{source.kind} {source.without_token_ids}".encode()).digest()
        known = self._known.pop(digest, None) or await self._try(source)
        self._known[digest] = known  # now the most recently used
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return known

    async def _try(self, source: GrammarSource) -> tuple[Verdict, Worker]:
        def run(trials: Trials) -> Verdict:
            return trials.run(source.kind, source.without_token_ids, check_interrupt)

        async def problem_of(schema: Schema) -> str:
            trial = self._on(
                self._quick_trial_worker, lambda: self._quick_trials.run("json", styled(schema), check_interrupt)
            )
            return (await trial).problem

        verdict = await self._on(self._quick_trial_worker, lambda: run(self._quick_trials))
        compiler = self._quick_compiler
        if not verdict.finished:
            verdict = await self._on(self._long_trial_worker, lambda: run(self._long_trials))
            compiler = self._long_compiler
        if verdict.problem and (located := await blame.locate(source.schemas, problem_of)):
            verdict = verdict._replace(problem=located)
        return verdict, compiler


def _compile(source: GrammarSource, vocabulary: LLTokenizer) -> Grammar:
    try:
        return Grammar(source.kind, source.text, compile_grammar(source.kind, source.text, vocabulary))
    except ValueError as error:
        raise _unenforceable(source, str(error)) from None


def _unenforceable(source: GrammarSource, problem: str) -> InvalidParameterError:
    # llguidance goes on with its stack, its state or a numbered listing of the grammar.
    problem = re.split(r"<backtrace>|[Ss]tack backtrace:|<state>|\n +\d+ \| ", problem[:2000])[0]
    return InvalidParameterError(source.field, f"{source.field} cannot be enforced: {' '.join(problem.split())[:400]}")
