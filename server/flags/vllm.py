"""What becomes of one of vLLM's flags: our settings, a note for the log, or a refusal that says what to use."""

import json
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from ..values import json_object
from .vllm_table import CHECKPOINT_FORMATS, MAKERS_FILES, OTHER_DRAFTERS, REFUSED, UNNEEDED
from .words import FlagError


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()


class Set(NamedTuple):
    """One of our settings, and its value as a flag would have it."""

    name: str
    text: str
    is_vague: bool = False  # it gives way to any other flag that sets the same


class Rule(NamedTuple):
    takes: Takes
    # From the flag's value, which for a switch is "true" or "false". A string that it gives is a note for the log.
    convert: Callable[[str], Iterator[Set | str]]


def _unneeded(reason: str) -> Callable[[str], Iterator[str]]:
    return lambda _: iter([f"has no effect: {reason}"])


def _refused(flag: str, passing: list[str], advice: str) -> Callable[[str], Iterator[str]]:
    def convert(text: str) -> Iterator[str]:
        if text in MAKERS_FILES.get(flag, ()):
            yield f"{text} has no effect: the repository's files in transformers' layout are read"
        elif text not in passing:
            others = [value for value in passing if value not in ("true", "false")]
            raise FlagError(f"{f'takes only {_either(others)}' if others else 'is not supported'}; {advice}")

    return convert


def _either(values: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(values[:-1]), values[-1]]))


def _speculative_config(text: str) -> Iterator[Set | str]:
    config = json_object(text)
    model = config.pop("model", None)
    method = config.pop("method", None) or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    if re.fullmatch(OTHER_DRAFTERS, str(method)):  # a drafter changes how soon an answer comes, and never the answer
        yield f"has no effect: there is no {method} drafter, so answers may come more slowly; see --speculative"
        return
    if method in ("ngram", "ngram_gpu"):
        yield Set("speculative", "ngram")
    elif method not in ("draft_model", "medusa"):
        raise FlagError(f"has no method {method}; leave it out, or use --speculative ngram, draft:MODEL or medusa:PATH")
    elif model:
        yield Set("speculative", f"{method.removesuffix('_model')}:{model}")
    else:
        raise FlagError("needs a model, or the method ngram")
    if (tokens := config.pop("num_speculative_tokens", None)) is not None:
        yield Set("max_draft_tokens", str(tokens))
    if tuning := [key for key in config if key.startswith("prompt_lookup_")]:
        yield f"{', '.join(tuning)} has no effect: the server chooses how long a match to look for"
    if rest := config.keys() - tuning:
        raise FlagError(f"takes method, model and num_speculative_tokens; leave out {', '.join(sorted(rest))}")


def _structured_outputs_config(text: str) -> Iterator[Set | str]:
    config = json_object(text)
    if parser := config.pop("reasoning_parser", None):
        yield Set("reasoning_parser", str(parser))
    if config.pop("backend", None):
        yield "backend has no effect: llguidance enforces every grammar"
    if config:
        raise FlagError(f"takes backend and reasoning_parser; leave out {', '.join(config)}")


def _task_of(**tasks: str | None) -> Callable[[str], Iterator[Set]]:
    def convert(text: str) -> Iterator[Set]:
        if text not in tasks:
            raise FlagError(f"takes only {_either(list(tasks))}; use --task")
        if task := tasks[text]:
            yield Set("task", task, is_vague=task == "pooling")

    return convert


def _hf_overrides(text: str) -> Iterator[Set]:
    """Only those that make Qwen3-Reranker a classifier."""
    overrides = json_object(text)
    overrides.pop("is_original_qwen3_reranker", None)
    classes = overrides.pop("architectures", [])
    if overrides != {"classifier_from_token": ["no", "yes"]} or "ForSequenceClassification" not in str(classes):
        raise FlagError("takes only Qwen3-Reranker's; edit config.json in a copy of the model's folder, and serve that")
    yield Set("task", "classify")


def _quantization(text: str) -> Iterator[Set | str]:
    if text.lower() in CHECKPOINT_FORMATS:
        yield f"{text} has no effect: the checkpoint's own config says how it is quantized"
    elif text.lower() in ("int8", "int4"):
        yield Set("quantization", text)
    else:
        raise FlagError(f"cannot round to {text}; use int8 or int4, or leave it out for a checkpoint that is quantized")


def _lora_module(text: str) -> Iterator[Set]:
    if text.lstrip().startswith("{"):
        module = json_object(text)
        if not {"name", "path"} <= module.keys() <= {"name", "path", "base_model_name"}:
            raise FlagError(f"needs a name and a path, and has {json.dumps(list(module))}; use NAME=PATH")
        text = f"{module['name']}={module['path']}"
    yield Set("lora_modules", text)


def _listed(flags: str) -> Iterator[tuple[str, Takes, list[str]]]:
    """Each flag in one of the table's lists, with the values that pass."""
    for entry in flags.split():
        name, has_value, values = entry.partition("=")
        if not has_value:
            yield f"--{name.removeprefix('no-')}", Takes.NOTHING, ["true" if name.startswith("no-") else "false"]
        elif values == "...":
            yield f"--{name}", Takes.SEVERAL, []
        else:
            yield f"--{name}", Takes.ONE, values.split("|") if values else []


RULES = {
    **{flag: Rule(takes, _unneeded(why)) for why, flags in UNNEEDED.items() for flag, takes, _ in _listed(flags)},
    **{
        flag: Rule(takes, _refused(flag, passing, advice))
        for advice, flags in REFUSED.items()
        for flag, takes, passing in _listed(flags)
    },
    "--convert": Rule(Takes.ONE, _task_of(auto=None, none=None, embed="embed", classify="classify")),
    "--hf-overrides": Rule(Takes.ONE, _hf_overrides),
    "--runner": Rule(Takes.ONE, _task_of(auto=None, generate="generate", pooling="pooling")),
    "--speculative-config": Rule(Takes.ONE, _speculative_config),
    "--structured-outputs-config": Rule(Takes.ONE, _structured_outputs_config),
    # These are ours too, and vLLM gives them more forms.
    "--lora-modules": Rule(Takes.SEVERAL, _lora_module),
    "--quantization": Rule(Takes.ONE, _quantization),
}
