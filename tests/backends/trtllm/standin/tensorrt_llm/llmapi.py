import asyncio
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from llguidance import LLMatcher

from tests.backends.trtllm.models import adapter_modules, grammar_tokenizer, load_model

from . import bench, sampler
from .bench import Record, require
from .core import Core, Job, Update

_HF_NAMES = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_dense": "o_proj"}
_HF_NAMES |= {
    "mlp_h_to_4h": "gate_proj",
    "mlp_gate": "up_proj",
    "mlp_4h_to_h": "down_proj",
    "mlp_gate_up": "gate_up_proj",
}


class RequestError(RuntimeError):
    pass


class TorchLlmArgs(Record):
    recorded_as = "LLM"


class SamplingParams(Record):
    def check(self):
        require(self.top_p is None or 0 <= self.top_p <= 1, "require 0 <= top_p <= 1")
        require(self.top_k is None or self.top_k >= 0, "require top_k >= 0")
        require((self.logprobs or 0) <= 100, "too many logprobs")


class GuidedDecodingParams(Record):
    def check(self):
        require(sum(guide is not None for guide in vars(self).values()) == 1, "Only one guide can be used")


class KvCacheConfig(Record):
    def check(self):
        require(0 < self.free_gpu_memory_fraction < 1, "free_gpu_memory_fraction is out of range")
        require(self.max_attention_window is None or min(self.max_attention_window) > 0, "bad max_attention_window")


class NGramDecodingConfig(Record):
    def check(self):
        require(self.max_draft_len > 0 and self.max_matching_ngram_size > 0, "both sizes must be > 0 for NGram")


class DraftTargetDecodingConfig(Record):
    def check(self):
        folder = self.speculative_model_dir if bench.SERIES == "1.2" else self.speculative_model
        require(self.max_draft_len > 0 and Path(folder).is_dir(), "bad draft model")


class LoRARequest(Record):
    def check(self):
        require(bench.plain(self.lora_path, str) and Path(self.lora_path).exists(), "lora_path does not exist")


class RequestOutput:
    """Iterating yields this same object, changed."""

    def __init__(self, llm):
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None, generation_logits=None)]
        self.finished, self.job, self._llm, self._queue = False, None, llm, asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def deliver(self, update):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._queue.put_nowait, update)

    def abort(self):
        bench.calls_return.wait()
        self.job.cancelled = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        require(asyncio.get_running_loop() is self._loop, "this result belongs to another loop", RuntimeError)
        if self.finished:
            raise StopAsyncIteration
        update, output = await self._queue.get(), self.outputs[0]
        require(not update.fatal, "CUDA error: an illegal memory access was encountered", RuntimeError)
        require(update.error is None, update.error, RequestError)
        output.token_ids.extend(update.tokens)
        for entry in update.logprobs:
            output.logprobs.append({token: SimpleNamespace(logprob=value) for token, value in entry.items()})
        if update.logits:
            output.generation_logits = torch.stack(update.logits)
        if update.reason:
            self.finished = True
            output.finish_reason = update.reason if update.reason in ("length", "cancelled") else "stop"
            if update.reason == "stop_words":
                output.token_ids.pop()
        return self


class LLM:
    def __init__(self, *args, **kwargs):
        self.args = arguments = bench.bind("LLM", args, kwargs)
        bench.loads.append(arguments)
        cpp = getattr(arguments, "sampler_type", None) == "TRTLLMSampler"
        speculates = arguments.speculative_config is not None
        require(not (cpp and speculates), "TRTLLMSampler takes no draft tokens")
        require(arguments.disable_overlap_scheduler or not speculates, "speculation needs the overlap scheduler off")
        require(not (arguments.guided_decoding_backend and arguments.skip_tokenizer_init), "a tokenizer is required")
        self._sampler = sampler.CPP if cpp else f"torch {bench.SERIES}"
        self._lora = arguments.lora_config and bench.bind("LoraConfig", (), arguments.lora_config)
        require(not self._lora or len(self._lora.lora_dir) <= 1, "Expecting only a single lora dir")
        try:
            self._start_worker()
        except Exception as error:
            raise RuntimeError("Executor worker returned error") from error
        self._core = Core(arguments.max_batch_size or 2048, arguments.kv_cache_config.max_tokens)
        self._max_seq_len = min(arguments.max_seq_len, self._core.cache_tokens)  # which only the worker knows

    def _start_worker(self):
        if bench.start_error:
            raise bench.start_error
        load_model(self.args.model)
        if self.args.guided_decoding_backend == "llguidance":
            grammar_tokenizer(self.args.model)
        if bench.spawns_worker:
            bench.workers.append(subprocess.Popen(["/bin/sleep", "60"], env={"OMPI_COMM_WORLD_RANK": "0"}))

    def generate_async(self, *args, **kwargs):
        bench.calls_return.wait()
        require(self._core.alive, "LLM is shutting down", RuntimeError)
        call = bench.bind("generate_async", args, kwargs)
        params, prompt, arguments = call.sampling_params, call.inputs, self.args
        require(params.end_id is not None or not arguments.skip_tokenizer_init, "tokenizer is required to reset end_id")
        require(arguments.enable_chunked_prefill or len(prompt) <= arguments.max_num_tokens, "exceeds max_num_tokens")
        require(len(prompt) < arguments.max_seq_len, "the prompt leaves no room")
        try:
            bench.check_cpp_ranges(params)
        except RuntimeError as error:
            raise RequestError(str(error)) from None
        result = RequestOutput(self)
        if (room := self._max_seq_len - len(prompt)) <= 0:
            result.deliver(Update(error=f"`default_max_tokens` ({room}) must be greater than 0"))
            return result
        graphs_drop_adapters = bench.SERIES == "1.2" and arguments.cuda_graph_config is not None
        result.job = Job(
            model=load_model(arguments.model, self._adapter(call.lora_request)),
            decoding_model=load_model(arguments.model) if graphs_drop_adapters else None,
            prompt=prompt,
            max_tokens=min(params.max_tokens, room),
            sampler=sampler.Sampler(
                self._sampler, params, params.embedding_bias, -1 if params.ignore_eos else params.end_id
            ),
            deliver=result.deliver,
            streaming=call.streaming,
            salt=call.cache_salt,
            stop_words=[] if params.ignore_eos else [[token] for token in params.stop_token_ids or ()],
            logprobs=params.logprobs if bench.SERIES == "1.3" else params.logprobs or None,
            logits=params.return_generation_logits,
            matcher=self._matcher(params.guided_decoding),
        )
        self._core.add(result.job)
        return result

    def _adapter(self, request):
        if request is None or not self._lora:  # without a lora_config, the vendor drops the adapter
            return None
        rank = json.loads(Path(request.lora_path, "adapter_config.json").read_text())["r"]
        names = self._lora.trtllm_modules_to_hf_modules or _HF_NAMES
        require(set(self._lora.lora_target_modules) <= names.keys(), "no module of that name", RequestError)
        require(all(names[name] == _HF_NAMES[name] for name in names.keys() & _HF_NAMES), "crossed", AssertionError)
        require(self.args.speculative_config is None, "LoRA fails on draft tokens", RequestError)
        targets = {names[module] for module in self._lora.lora_target_modules}
        require(rank <= self._lora.max_lora_rank, "the adapter exceeds max_lora_rank", RequestError)
        require(adapter_modules(request.lora_path) <= targets, "a module is not in lora_target_modules", RequestError)
        return request.lora_path

    def _matcher(self, guide):
        if guide is None or self.args.guided_decoding_backend != "llguidance" or "guided_decoding" in bench.dropped:
            return None
        if guide.json is not None:
            grammar = LLMatcher.grammar_from_json_schema(guide.json)
        else:
            grammar = (
                LLMatcher.grammar_from_regex(guide.regex) if guide.regex else LLMatcher.grammar_from_lark(guide.grammar)
            )
        matcher = LLMatcher(grammar_tokenizer(self.args.model), grammar)
        require(not matcher.is_error(), f"LLGuidance matcher error: {matcher.get_error()}", RequestError)
        return matcher

    def shutdown(self):
        bench.calls_return.wait()
        self._core.stop()
        for worker in bench.workers:
            worker.terminate()
