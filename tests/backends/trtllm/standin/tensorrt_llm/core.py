"""The executor behind both APIs: a thread that advances each request in turn, and answers in uneven chunks."""

import itertools
import threading
import time
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from transformers import DynamicCache

from . import bench


@dataclass
class Update:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    reason: str | None = None
    error: str | None = None
    fatal: bool = False


@dataclass(eq=False, kw_only=True)
class Job:
    model: Any
    decoding_model: Any = None  # where the steps after the first run another
    prompt: list
    max_tokens: int
    sampler: Any
    deliver: Any
    streaming: bool
    salt: Any = None
    stop_words: Any = ()
    logprobs: int | None = None
    logits: bool = False
    matcher: Any = None
    cancelled: bool = False
    done: bool = False
    cache: Any = None
    output: list = field(default_factory=list)
    pending: Update = field(default_factory=Update)


class Core:
    def __init__(self, max_batch_size, cache_tokens, window=None):
        self.alive, self.active, self._batch = True, [], max_batch_size
        self.cache_tokens = min(cache_tokens or bench.cache_tokens, bench.cache_tokens)
        self._window = window or self.cache_tokens
        self._chunk_sizes = itertools.cycle([1, 3, 2, 1, 1, 4, 2])
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        bench.cores.append(self)

    def add(self, job):
        vocab_size, bias = job.model.config.vocab_size, job.sampler.bias
        bench.require(all(bench.plain(token, int) and 0 <= token < vocab_size for token in job.prompt), "bad token id")
        bench.require(bench.plain(job.max_tokens, int) and job.max_tokens > 0, "max_tokens must be greater than 0")
        bench.require(bias is None or (bias.shape, bias.dtype) == ((vocab_size,), torch.float32), "bad embedding_bias")
        bench.jobs.append(job)
        self.active.append(job)

    def stop(self):
        self.alive = False
        self._thread.join()

    def _run(self):
        while self.alive:
            time.sleep(0 if self.active and not bench.stalled else 0.001)
            for job in [] if bench.stalled else self._admitted():
                if self.alive:
                    self._advance(job)

    def _admitted(self):
        """GUARANTEED_NO_EVICT: in order, while the cache holds all that each request could come to."""
        jobs = self.active[: self._batch]
        reserved = itertools.accumulate(min(len(job.prompt) + job.max_tokens, self._window) for job in jobs)
        return [job for job, total in zip(jobs, reserved, strict=True) if total <= self.cache_tokens or job.cancelled]

    def _advance(self, job):
        update = job.pending
        bench.broken = bench.broken or bool(bench.breaks_on and bench.breaks_on(job))
        if bench.broken:
            update.error = "CUDA error: an illegal memory access was encountered"
        elif job.cancelled:
            update.reason = "cancelled"
        elif len(job.output) == 2 and job.prompt == bench.fail_prompt:
            update.error = "planted failure\n1 0x7f00 stack"
        elif len(job.output) == 2 and job.prompt == bench.die_prompt:
            self.alive, update.fatal = False, True
        else:
            self._generate(job, update)
        job.done = bool(update.reason or update.error or update.fatal)
        if job.done:
            self.active.remove(job)
            job.cache = None
        # Without speculation, which returns no logits, the vendor's chunks are single tokens.
        if job.done or (job.streaming and (job.logits or len(update.tokens) >= next(self._chunk_sizes))):
            job.pending = Update()
            job.deliver(update)

    def _generate(self, job, update):
        job.cache = job.cache or DynamicCache(config=job.model.config)
        # Later releases of transformers rename the argument.
        keyword = "cache" if "cache" in signature(job.model.forward).parameters else "past_key_values"
        with torch.no_grad():
            inputs = torch.tensor([job.output[-1:] or job.prompt])
            model = (job.output and job.decoding_model) or job.model
            logits = model(inputs, use_cache=True, logits_to_keep=1, **{keyword: job.cache}).logits[0, -1]
        if job.matcher is not None:
            allowed = torch.frombuffer(bytearray(job.matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
            logits = logits.masked_fill(allowed == 0, -torch.inf)
        token, logprobs = job.sampler.draw(logits, job.prompt + job.output, len(job.output), job.logprobs)
        if job.matcher is not None and job.matcher.is_stopped():
            job.matcher = None
        elif job.matcher is not None and not job.matcher.try_consume_tokens([token]):
            update.error = f"failed to accept last new token: {token}"
            return
        if token == job.sampler.end_id:
            update.reason = "end_id"
            return
        job.output.append(token)
        update.tokens.append(token)
        update.logprobs += [logprobs] if job.logprobs is not None else []
        update.logits += [logits] if job.logits else []
        if [token] in job.stop_words:
            update.reason = "stop_words"
        elif len(job.output) == job.max_tokens:
            update.reason = "length"
