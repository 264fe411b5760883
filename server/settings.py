"""Every setting, declared once. Its flag, its variable and its help follow from the declaration."""

import argparse
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, TypeVar

from .text.reasoning import REASONING_PARSERS
from .text.tools.formats import TOOL_CALL_PARSERS

S = TypeVar("S", bound="LoadSettings")

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number") from None
        if not low <= value <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, and is {text}")
        return value

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, and is {text!r}")
        return text.lower()

    return parse


def _like(pattern: str, form: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must be {form}, and is {text!r}")
        return text

    return parse


def _switch(text: str) -> bool:
    return _one_of("true", "false", "1", "0", "yes", "no")(text) in ("true", "1", "yes")


def _word(text: str) -> str:
    if not text or text != "".join(text.split()):
        raise argparse.ArgumentTypeError("must not be empty or hold whitespace")
    return text


_count = _number(int, 1, 2**31 - 1)
_seconds = _number(float, 0, 1e6)
_timeout = _number(float, 0.01, 1e6)


def _setting(default: Any, parse: Callable[[str], Any], description: str) -> Any:
    """Declare a setting. With a tuple as its default the flag can be repeated, and the variable is a list of words."""
    return field(default=default, metadata={"parse": parse, "help": description})


def _checked(setting: Field[Any], value: object) -> object:
    parse = setting.metadata["parse"]
    if value is None:
        return setting.default
    if setting.default == ():
        values = value if isinstance(value, Collection) and not isinstance(value, str | bytes) else [value]
        return tuple(parse(_as_flag(one)) for one in values)
    return parse(_as_flag(value))


def _as_flag(value: object) -> str:
    if not isinstance(value, str | Real | PurePath):
        raise argparse.ArgumentTypeError(f"cannot be of type {type(value).__name__}")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """What a backend loads, and how. Every command that loads a model takes these."""

    model: str = _setting("", str, "a Hugging Face name, NAME:Q4_K_M, a folder or a GGUF file")
    revision: str | None = _setting(None, _word, "the branch, tag or commit of MODEL on the hub (default: main)")
    backend: str = _setting("auto", str, "a name that `slotserve backends` lists, or auto for the best one here")
    backend_option: Sequence[str] = _setting((), str, "NAME=VALUE, for the chosen backend")
    dtype: str = _setting("auto", _one_of("auto", "float32", "float16", "bfloat16"), "the precision to run in")
    threads: int | None = _setting(None, _number(int, 1, 1024), "compute threads (default: the usable physical cores)")
    max_num_seqs: int | None = _setting(None, _number(int, 1, 65536), "sequences that run at once")
    max_num_batched_tokens: int | None = _setting(None, _count, "tokens computed in one step")
    max_model_len: int | None = _setting(None, _count, "prompt plus output (default: the model's, if the cache allows)")
    kv_cache_tokens: int | None = _setting(None, _count, "the KV cache's size (default: from free memory)")
    task: str = _setting("auto", _one_of("auto", "generate", "embed"), "auto goes by the model's files")
    quantization: str | None = _setting(None, _one_of("int8", "int4"), "int8 or int4: quantize the weights at load")
    attention_window: int | None = _setting(None, _count, "tokens that each token attends to, itself included")
    sink_tokens: int = _setting(0, _number(int, 0, 2**31 - 1), "first tokens that stay visible behind that window")
    gpu_weights_percent: float = _setting(
        1.0, _number(float, 0, 1), "the share of layers kept on the device, from 0 to 1"
    )
    speculative: str | None = _setting(
        None,
        _like(r"off|ngram|(draft|medusa):.+", "off, ngram, draft:MODEL or medusa:PATH"),
        "off, ngram, draft:MODEL or medusa:PATH (default: ngram on cpu, else off)",
    )
    max_draft_tokens: int = _setting(11, _number(int, 1, 64), "the longest draft that speculation tries")
    lora_modules: Sequence[str] = _setting((), _like(r"[\w.:/-]{1,128}=.+", "NAME=PATH"), "NAME=PATH of a PEFT adapter")
    lora_dir: Path | None = _setting(None, Path, "allow adapters from inside this folder to be loaded while serving")
    async_scheduling: bool | None = _setting(
        None, _switch, "launch a step before the last has returned (default: on accelerators, and in a pipeline)"
    )
    tensor_parallel_size: int = _setting(1, _count, "devices that share each layer")
    pipeline_parallel_size: int = _setting(1, _count, "runs of layers, each on devices of its own")
    enable_expert_parallel: bool = _setting(False, _switch, "give each tensor-parallel device whole experts")
    decode_context_parallel_size: int = _setting(1, _count, "tensor-parallel devices that share out a KV head's tokens")
    cp_kv_cache_interleave_size: int = _setting(1, _count, "consecutive tokens that go to one of those devices")

    def __post_init__(self) -> None:
        """Check a program's values as flags are checked. Raises `ValueError`."""
        for setting in fields(self):
            try:
                object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
            except argparse.ArgumentTypeError as error:
                raise ValueError(f"{setting.name}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LoadSettings):
    """A `Model`'s settings: what it loads, and how it takes requests."""

    served_model_name: str | None = _setting(None, str, "the model's name in the API, or several (default: MODEL)")
    served_model_alias: Sequence[str] = _setting((), str, "another name that the model answers to")
    clamp_max_tokens: bool = _setting(False, _switch, "cut a max_tokens that does not fit to the room left")
    max_queue: int = _setting(1024, _count, "sequences that may wait for a slot; beyond that, 429")
    stall_timeout: float = _setting(120.0, _timeout, "seconds without progress before the backend counts as stuck")
    tokenizer: str | None = _setting(None, str, "where the tokenizer and template are, if not with MODEL")
    chat_template: Path | None = _setting(None, Path, "a Jinja file to use instead of the model's template")
    allow_control_markers: bool = _setting(False, _switch, "let markers typed in chat messages become control tokens")
    tool_call_parser: str | None = _setting(
        None, _one_of(*TOOL_CALL_PARSERS), "the format of tool calls, by vLLM's name (default: the template's)"
    )
    reasoning_parser: str | None = _setting(
        None, _one_of(*sorted(REASONING_PARSERS)), "the format of reasoning, by vLLM's name (default: the template's)"
    )

    def __post_init__(self) -> None:
        """Of a list of names, the first is the model's own and the others are aliases."""
        given: object = self.served_model_name
        names = list(given) if isinstance(given, list | tuple) else [given]
        object.__setattr__(self, "served_model_name", names[0] if names else None)
        super().__post_init__()
        object.__setattr__(self, "served_model_alias", (*map(str, names[1:]), *self.served_model_alias))

    @property
    def names(self) -> list[str]:
        """What the model answers to, its own name first."""
        return list(dict.fromkeys([self.served_model_name or self.model, *self.served_model_alias]))


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ModelSettings):
    """A `Server`'s settings: its model's, and those for HTTP."""

    host: str = _setting("127.0.0.1", str, "the address to listen on")
    port: int = _setting(8000, _number(int, 0, 65535), "the port to listen on; 0 takes a free one")
    api_key: Sequence[str] = _setting((), _word, "require one of these keys; each counts as its own caller")
    allowed_origins: Sequence[str] = _setting((), _word, "origins that browsers may call from, or * for any")
    allowed_hosts: Sequence[str] = _setting((), _word, "answer only requests whose Host has one of these names")
    max_body_bytes: int = _setting(8 * 2**20, _count, "the largest request body")
    client_timeout: float = _setting(
        60.0, _timeout, "seconds for a client to send its body, or to take more of a reply"
    )
    shutdown_delay: float = _setting(0.0, _seconds, "seconds to keep taking requests after SIGTERM fails readiness")
    drain_timeout: float = _setting(30.0, _seconds, "seconds for open requests to finish after that")


@dataclass(frozen=True, kw_only=True)
class VerifySettings(LoadSettings):
    model: str = _setting(SMALL_MODEL, str, f"as for serve (default: {SMALL_MODEL})")
    reference_model: str | None = _setting(None, str, "the checkpoint that MODEL was built from, if MODEL is an engine")
    report: Path = _setting(Path("slotserve-verify.json"), Path, "where to write the results as JSON")


def add_flags(parser: argparse.ArgumentParser, kind: type[LoadSettings]) -> None:
    parser.epilog = (
        "Each flag also reads SLOTSERVE_<FLAG>, such as SLOTSERVE_MAX_MODEL_LEN; MODEL reads SLOTSERVE_MODEL."
    )
    for setting in fields(kind):
        flag = f"--{setting.name.replace('_', '-')}"
        default = setting.default
        description = setting.metadata["help"] + (f" (default: {default})" if default else "")
        if setting.name == "model":
            parser.add_argument("model", nargs="?", metavar="MODEL", help=setting.metadata["help"])
        elif setting.name == "served_model_name":
            parser.add_argument(flag, nargs="+", action="append", help=description)
        elif setting.metadata["parse"] is _switch:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
        elif isinstance(default, tuple):
            # vLLM's flag takes several at once. The others take one, so that they can come before MODEL.
            several: dict[str, Any] = (
                {"nargs": "+", "action": "extend"} if setting.name == "lora_modules" else {"action": "append"}
            )
            parser.add_argument(flag, type=setting.metadata["parse"], help=description, **several)
        else:
            parser.add_argument(flag, type=setting.metadata["parse"], help=description)


def read_settings(kind: type[S], flags: argparse.Namespace, environment: Mapping[str, str]) -> S:
    """Build settings from flags, which win, and non-empty variables. Raises `argparse.ArgumentTypeError`."""
    _gather_names(flags)
    values = {}
    for setting in fields(kind):
        variable = f"SLOTSERVE_{setting.name.upper()}"
        parse = setting.metadata["parse"]
        if (given := getattr(flags, setting.name)) is not None:
            values[setting.name] = given
        elif text := environment.get(variable, "").strip():
            if setting.name == "port" and text.startswith("tcp://"):
                continue  # Kubernetes sets this in every pod once a Service is called slotserve
            try:
                values[setting.name] = tuple(map(parse, text.split())) if setting.default == () else parse(text)
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentTypeError(f"{variable}: {error}") from None
    settings = kind(**values)
    if not settings.model:
        raise argparse.ArgumentTypeError("give a MODEL, or set SLOTSERVE_MODEL")
    return settings


def _gather_names(flags: argparse.Namespace) -> None:
    """Join the lists that each --served-model-name gave. Where MODEL came straight after one, take it back out."""
    if lists := getattr(flags, "served_model_name", None):
        if flags.model is None:
            flags.model = next((names.pop() for names in reversed(lists) if len(names) > 1), None)
        flags.served_model_name = [name for names in lists for name in names]
