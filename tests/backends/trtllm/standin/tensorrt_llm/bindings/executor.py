import enum
import itertools
import queue
from datetime import timedelta
from types import SimpleNamespace

import torch

from tests.backends.trtllm.models import load_model

from .. import bench, sampler
from ..bench import Record, require
from ..core import Core, Job

FinishReason = enum.Enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED")
_PADDING = 5  # columns past the vocabulary, which hold rubbish


class Request(Record):
    def check(self):
        require(self.cache_salt_id is None or 0 <= self.cache_salt_id < 2**64, "incompatible arguments", TypeError)


class SamplingConfig(Record):
    check = bench.check_cpp_ranges


class OutputConfig(Record):
    pass


class LoraConfig(Record):
    recorded_as = "executor.LoraConfig"


class Executor:
    def __init__(self, weights, build, arguments):
        self._weights, self._build, self._arguments = weights, build, arguments
        window = max(arguments.max_attention_window_size or [0])
        self._core = Core(
            arguments.max_batch_size or build["max_batch_size"], arguments.max_tokens_in_paged_kv_cache, window
        )
        self._max_seq_len = build["max_seq_len"] if window else min(build["max_seq_len"], self._core.cache_tokens)
        self._jobs, self._ids, self._responses = {}, itertools.count(1), queue.SimpleQueue()
        load_model(weights)

    def can_enqueue_requests(self):
        return self._core.alive

    def enqueue_request(self, request):
        bench.calls_return.wait()
        require(self._core.alive, "Assertion failed: Shutdown called", RuntimeError)
        request_id, outputs = next(self._ids), request.output_config
        if problem := self._problem(request):
            self._responses.put(_response(request_id, error=problem))
            return request_id
        job = self._jobs[request_id] = Job(
            model=load_model(self._weights, request.lora_config and request.lora_config.weights),
            prompt=request.input_token_ids,
            max_tokens=min(request.max_tokens, self._max_seq_len - len(request.input_token_ids)),
            sampler=sampler.Sampler(sampler.CPP, request.sampling_config, request.embedding_bias, request.end_id),
            deliver=lambda update: self._deliver(request_id, update),
            streaming=request.streaming,
            salt=request.cache_salt_id,
            stop_words=request.stop_words or (),
            logits=bool(outputs.return_generation_logits and self._arguments.gather_generation_logits),
        )
        self._core.add(job)
        return request_id

    def _problem(self, request):
        build, plugins = self._build, self._build["plugin_config"]
        packed = plugins["context_fmha"] and plugins["remove_input_padding"]
        longest = min(self._max_seq_len - 1, build["max_num_tokens" if packed else "max_input_len"])
        if len(request.input_token_ids) > longest:
            return f"Prompt length ({len(request.input_token_ids)}) exceeds maximum input length ({longest})."
        if request.sampling_config.beam_width != (self._arguments.max_beam_width or build["max_beam_width"]):
            return "Requested beam width is not equal to the configured one"
        if build["kv_cache_type"] == "DISABLED" and request.max_tokens > 1:
            return "Disabled KV cache is intended for context phase only"
        return None

    def _deliver(self, request_id, update):
        if update.fatal:
            return
        logits = None
        if update.logits:
            logits = torch.nn.functional.pad(torch.stack(update.logits), (0, _PADDING), value=1e4)[:, None]
        result = SimpleNamespace(
            output_token_ids=[update.tokens],
            generation_logits=logits,
            is_final=bool(update.reason),
            finish_reasons=[FinishReason[(update.reason or "not_finished").upper()]],
        )
        self._responses.put(_response(request_id, update.error, None if update.error else result))

    def await_responses(self, timeout=None):
        require(isinstance(timeout, timedelta), "this would wait for ever", TypeError)
        bench.calls_return.wait()
        try:
            responses = [self._responses.get(timeout=timeout.total_seconds())]
        except queue.Empty:
            return []
        return responses + [self._responses.get() for _ in range(self._responses.qsize())]

    def cancel_request(self, request_id, /):
        bench.calls_return.wait()
        job = self._jobs[request_id]
        if job.logits and job.streaming and not job.done:
            self._core.alive = False  # as the vendor's does
        job.cancelled = True

    def shutdown(self):
        bench.calls_return.wait()
        self._core.stop()


def _response(request_id, error=None, result=None):
    return SimpleNamespace(request_id=request_id, has_error=lambda: bool(error), error_msg=error, result=result)
