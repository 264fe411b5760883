"""Every setting, declared once. Its flag, its variable and its help follow from the declaration."""

import argparse
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path, PurePath
from typing import Any

from .text.reasoning import REASONING_PARSERS
from .text.tools.formats import TOOL_CALL_PARSERS
from .values import count, count_or_auto, json_object, like, number, one_of, seconds, secret, switch, timeout, word

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BY_TEMPLATE = "; leave it out, and the template tells the format"

# The other keys of vLLM's --kv-transfer-config tune its transport.
KV_TRANSFER_CHOICES = {
    "kv_connector": ("NixlConnector",),
    "kv_role": ("kv_both", "kv_producer", "kv_consumer"),
    "kv_load_failure_policy": ("recompute",),
}

MAX_IMAGES = 100
MAX_BODY_BYTES = 8 * 2**20


def _setting(
    default: Any, parse: Callable[[str], Any], description: str, *, section: str = "", is_list: bool = False
) -> Any:
    """Declare a setting. With a tuple as its default the flag can be repeated, and the variable is a list of words.

    A `section` of --help begins with this setting.
    """
    metadata = {"parse": parse, "help": description, "section": section, "is_list": is_list or default == ()}
    return field(default=default, metadata=metadata)


def _url(text: str) -> str:
    return text and like(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", "a URL, such as http://router:8000")(text)


def _checked(setting: Field[Any], value: object) -> object:
    parse = setting.metadata["parse"]
    if value is None:
        return setting.default
    if setting.default == ():
        values = value if isinstance(value, Collection) and not isinstance(value, str | bytes) else [value]
        return tuple(parse(_as_flag(one)) for one in values)
    if isinstance(value, Mapping) and parse is json_object:
        return parse(json.dumps(dict(value), default=str))
    return parse(_as_flag(value))


def _as_flag(value: object) -> str:
    if not isinstance(value, str | Real | PurePath):
        raise argparse.ArgumentTypeError(f"cannot be of type {type(value).__name__}")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        """Check a program's values as flags are checked. Raises `ValueError`."""
        for setting in fields(self):
            try:
                object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
            except argparse.ArgumentTypeError as error:
                raise ValueError(f"{setting.name}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    """What a backend loads, and how. Every command that loads a model takes these."""

    model: str = _setting("", str, "a Hugging Face name, NAME:Q4_K_M, a folder or a GGUF file")
    revision: str | None = _setting(None, word, "the branch, tag or commit of MODEL on the hub (default: main)")
    backend: str = _setting("auto", str, "a name that `slotserve backends` lists, or auto for the best one here")
    backend_option: Sequence[str] = _setting((), str, "NAME=VALUE, for the chosen backend")
    dtype: str = _setting(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16", half="float16", float="float32"),
        "the precision to run in",
    )
    task: str = _setting(
        "auto",
        one_of("auto", "generate", "embed", "classify", "pooling", embedding="embed", score="classify"),
        "auto goes by the model's files",
    )
    quantization: str | None = _setting(None, one_of("int8", "int4"), "int8 or int4: quantize the weights at load")
    enforce_eager: bool = _setting(False, switch, "record no graphs on the device")
    threads: int | None = _setting(
        None, number(int, 1, 1024), "compute threads (default: the usable physical cores)", section="capacity"
    )
    max_num_seqs: int | None = _setting(None, number(int, 1, 65536), "sequences that run at once")
    max_num_batched_tokens: int | None = _setting(None, count, "tokens computed in one step")
    max_model_len: int | None = _setting(
        None, count_or_auto, "prompt plus output (default: the model's, if the cache allows)"
    )
    kv_cache_tokens: int | None = _setting(None, count, "the KV cache's size (default: from free memory)")
    kv_cache_dtype: str = _setting(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16", "fp8", fp8_e4m3="fp8"),
        "the KV cache's precision, such as float16 on cpu or fp8 on torch",
    )
    gpu_memory_utilization: float | None = _setting(
        None,
        number(float, 0.01, 1),
        "the share of the device's free memory that the weights, a step and the KV cache take together",
    )
    attention_window: int | None = _setting(
        None, count, "tokens that each token attends to, itself included", section="features"
    )
    sink_tokens: int = _setting(0, number(int, 0, 2**31 - 1), "first tokens that stay visible behind that window")
    gpu_weights_percent: float = _setting(
        1.0, number(float, 0, 1), "the share of layers kept on the device, from 0 to 1"
    )
    speculative: str | None = _setting(
        None,
        like(r"off|ngram|(draft|medusa):.+", "off, ngram, draft:MODEL or medusa:PATH"),
        "off, ngram, draft:MODEL or medusa:PATH (default: ngram on cpu, else off)",
    )
    max_draft_tokens: int = _setting(11, number(int, 1, 64), "the longest draft that speculation tries")
    lora_modules: Sequence[str] = _setting((), like(r"[\w.:/-]{1,128}=.+", "NAME=PATH"), "NAME=PATH of a PEFT adapter")
    lora_dir: Path | None = _setting(None, Path, "allow adapters from inside this folder to be loaded while serving")
    language_model_only: bool = _setting(False, switch, "load no vision tower, and take only text")
    limit_mm_per_prompt: Mapping[str, Any] | None = _setting(
        None, json_object, f'the most images in a request, as {{"image": N}} (default: {MAX_IMAGES})'
    )
    async_scheduling: bool | None = _setting(
        None, switch, "launch a step before the last has returned (default: on accelerators, and in a pipeline)"
    )
    tensor_parallel_size: int = _setting(1, count, "devices that share each layer", section="parallelism")
    pipeline_parallel_size: int = _setting(1, count, "runs of layers, each on devices of its own")
    enable_expert_parallel: bool = _setting(False, switch, "give each tensor-parallel device whole experts")
    decode_context_parallel_size: int = _setting(1, count, "tensor-parallel devices that share out a KV head's tokens")
    cp_kv_cache_interleave_size: int = _setting(1, count, "consecutive tokens that go to one of those devices")

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind, most in (self.limit_mm_per_prompt or {}).items():
            if kind not in ("image", "video", "audio") or type(most) is not int or most < 0:
                raise ValueError(f"limit_mm_per_prompt: {kind!r} must be image, video or audio, with a count from 0")

    @property
    def max_images(self) -> int:
        """In a request, if the model takes any."""
        return 0 if self.language_model_only else int((self.limit_mm_per_prompt or {}).get("image", MAX_IMAGES))


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LoadSettings):
    """A `Model`'s settings: what it loads, and how it takes requests."""

    served_model_name: str | None = _setting(
        None, str, "the model's name in the API, or several (default: MODEL)", section="requests", is_list=True
    )
    served_model_alias: Sequence[str] = _setting((), str, "another name that the model answers to")
    clamp_max_tokens: bool = _setting(False, switch, "cut a max_tokens that does not fit to the room left")
    max_queue: int = _setting(1024, count, "sequences that may wait for a slot; beyond that, 429")
    stall_timeout: float = _setting(120.0, timeout, "seconds without progress before the backend counts as stuck")
    enable_prefix_caching: bool = _setting(True, switch, "let requests that begin alike share their KV cache")
    kv_offloading_size: float | None = _setting(
        None, number(float, 0, 2**20), "GiB of host memory that keep what the prefix cache evicts"
    )
    seed: int | None = _setting(None, number(int, 0, 2**64 - 1), "draw the seeds of requests that have none from this")
    generation_config: str = _setting(
        "auto",
        one_of("auto", "vllm"),
        "auto takes sampling defaults from the model's generation_config.json, and vllm takes none",
    )
    override_generation_config: Mapping[str, Any] | None = _setting(
        None, json_object, "sampling defaults as JSON, over those"
    )
    allowed_media_domains: Sequence[str] = _setting(
        (),
        like(r"(\w[\w.-]*|\[[\da-fA-F:.]+\])(:\d{1,5})?", "a host, such as example.com or example.com:8443"),
        "a host that images may be fetched from (default: only data: URLs are read)",
    )
    tokenizer: str | None = _setting(
        None, str, "where the tokenizer and template are, if not with MODEL", section="chat"
    )
    chat_template: Path | None = _setting(None, Path, "a Jinja file to use instead of the model's template")
    default_chat_template_kwargs: Mapping[str, Any] | None = _setting(
        None, json_object, "the template's variables as JSON, under those of a request"
    )
    allow_control_markers: bool = _setting(False, switch, "let markers typed in chat messages become control tokens")
    tool_call_parser: str | None = _setting(
        None,
        one_of(*TOOL_CALL_PARSERS, advice=_BY_TEMPLATE),
        "the format of tool calls, by vLLM's name (default: the template's)",
    )
    reasoning_parser: str | None = _setting(
        None,
        one_of(*sorted(REASONING_PARSERS), advice=_BY_TEMPLATE),
        "the format of reasoning, by vLLM's name (default: the template's)",
    )

    def __post_init__(self) -> None:
        """Of a list of names, the first is the model's own and the others are aliases."""
        given: object = self.served_model_name
        names = list(given) if isinstance(given, list | tuple) else [given]
        object.__setattr__(self, "served_model_name", names[0] if names else None)
        super().__post_init__()
        object.__setattr__(self, "served_model_alias", (*map(str, names[1:]), *self.served_model_alias))
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ValueError("kv_offloading_size: extends the prefix cache, which --no-enable-prefix-caching turns off")

    @property
    def names(self) -> list[str]:
        """What the model answers to, its own name first."""
        return list(dict.fromkeys([self.served_model_name or self.model, *self.served_model_alias]))


@dataclass(frozen=True, kw_only=True)
class HttpSettings(Settings):
    """What a server and a relay share."""

    host: str = _setting("127.0.0.1", str, "the address to listen on", section="HTTP")
    port: int = _setting(8000, number(int, 0, 65535), "the port to listen on; 0 takes a free one")
    api_key: Sequence[str] = _setting((), word, "require one of these keys; each counts as its own caller")
    allowed_origins: Sequence[str] = _setting((), word, "origins that browsers may call from, or * for any")
    allowed_hosts: Sequence[str] = _setting((), word, "answer only requests whose Host has one of these names")
    max_body_bytes: int = _setting(MAX_BODY_BYTES, count, "the largest request body")
    client_timeout: float = _setting(60.0, timeout, "seconds for a client to send its body, or to take more of a reply")
    shutdown_delay: float = _setting(0.0, seconds, "seconds to keep taking requests after SIGTERM fails readiness")
    drain_timeout: float = _setting(30.0, seconds, "seconds for open requests to finish after that")
    ssl_certfile: Path | None = _setting(None, Path, "serve HTTPS with this PEM certificate chain", section="TLS")
    ssl_keyfile: Path | None = _setting(None, Path, "its private key, if that is in another file")
    ssl_ca_certs: Path | None = _setting(None, Path, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int = _setting(
        0, number(int, 0, 2), "1 checks a client's certificate if it has one, and 2 requires one"
    )
    ssl_ciphers: str | None = _setting(None, word, "OpenSSL's list of the ciphers for TLS 1.2")
    # The command applies the first two. A program sets up `logging` itself.
    log_level: str = _setting(
        "info",
        one_of("debug", "info", "warning", "error", "critical", warn="warning", trace="debug"),
        "debug, info, warning, error or critical",
        section="logs and traces",
    )
    log_format: str = _setting("text", one_of("text", "json"), "text, or json for an object on each line")
    access_log: bool = _setting(True, switch, "log a line for each request that succeeds, as for those that fail")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(HttpSettings, ModelSettings):
    """A `Server`'s settings: its model's, and those for HTTP."""

    otlp_traces_endpoint: str | None = _setting(None, word, "send OpenTelemetry traces here; needs slotserve[otel]")
    hand_over: bool = _setting(
        True, switch, "at SIGTERM, leave the requests that came through a relay to other workers", section="fleet"
    )
    target_itl_ms: float | None = _setting(
        None,
        number(float, 0.01, 1e6),
        "milliseconds between tokens; decline requests that another worker serves better",
    )
    kv_events_config: Mapping[str, Any] | None = _setting(
        None, json_object, "tell routers what is cached, as vLLM's JSON; needs slotserve[kv-events]"
    )
    kv_transfer_secret: str | None = _setting(
        None, secret, "take part in a prefill and decode split with workers that have the same", section="KV transfer"
    )
    kv_transfer_url: str | None = _setting(
        None,
        like(r"https?://[^\s?#@]{1,512}", "an http or https URL, such as http://10.0.0.7:8000"),
        "where peers reach this worker (default: the address that the router called)",
    )
    kv_transfer_timeout: float = _setting(30.0, timeout, "seconds that KV stays on offer, and that a fetch may take")
    kv_transfer_config: Mapping[str, Any] | None = _setting(
        None, json_object, "vLLM's JSON, whose kv_role can keep the worker to one side of the split"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kv_transfer_secret and (self.kv_transfer_url or self.kv_transfer_config is not None):
            name = "kv_transfer_url" if self.kv_transfer_url else "kv_transfer_config"
            raise ValueError(f"{name}: needs --kv-transfer-secret, the same on every worker (docs/kv-transfer.md)")
        for key, allowed in KV_TRANSFER_CHOICES.items():
            if (self.kv_transfer_config or {}).get(key, allowed[0]) not in allowed:
                raise ValueError(f"kv_transfer_config: {key} takes only {', '.join(allowed)}")


@dataclass(frozen=True, kw_only=True)
class RelaySettings(HttpSettings):
    upstream: str = _setting("", _url, "the router, or a Service of workers", section="relaying")
    max_resumes: int = _setting(32, number(int, 0, 1000), "times that one reply may break off and be asked for again")
    retry_timeout: float = _setting(30.0, seconds, "seconds to keep asking while no worker takes a request")
    silence_timeout: float = _setting(30.0, timeout, "seconds of silence after which a stream's worker counts as lost")
    max_held_bytes: int = _setting(2**30, count, "of all the long bodies that are kept to be sent again; beyond, 429")


@dataclass(frozen=True, kw_only=True)
class BatchSettings(ModelSettings):
    input_file: Path | None = _setting(None, Path, "or -i: the requests, one on each line", section="batch")
    output_file: Path | None = _setting(None, Path, "or -o: the replies; an unfinished file is continued")
    max_body_bytes: int = _setting(MAX_BODY_BYTES, count, "the largest request body")


@dataclass(frozen=True, kw_only=True)
class VerifySettings(LoadSettings):
    model: str = _setting(SMALL_MODEL, str, f"as for serve (default: {SMALL_MODEL})")
    reference_model: str | None = _setting(
        None, str, "the checkpoint that MODEL was built from, if MODEL is an engine", section="verification"
    )
    report: Path = _setting(Path("slotserve-verify.json"), Path, "where to write the results as JSON")
