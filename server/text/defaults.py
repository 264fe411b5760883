"""How a model's own files say that it should generate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...backends import CheckpointError, StartupError
from ...backends.checkpoint import read_text_settings
from ...sampling import InvalidParameterError, SamplingParams
from ...sampling.slots import MAX_END_IDS

_SAMPLING_FIELDS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # fields of SamplingParams
    max_tokens: int | None
    end_ids: frozenset[int]


def read_defaults(folder: Path, tokenizer_end_id: int | None) -> GenerationDefaults:
    generation = read_text_settings(folder, "generation_config.json")
    sampling = {name: generation.get(name, kind) for name, kind in _SAMPLING_FIELDS.items() if name in generation}
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except InvalidParameterError as error:
        raise CheckpointError(f"{generation.file}: {error}") from None

    end_ids = set() if tokenizer_end_id is None else {tokenizer_end_id}
    model = read_text_settings(folder, "config.json")
    for config in (generation, model, model.section("text_config")):
        listed = config.get("eos_token_id", int | list[int], [])
        end_ids.update([listed] if isinstance(listed, int) else listed)
        if len(end_ids) > MAX_END_IDS:
            raise config.error("eos_token_id", f"lists more than {MAX_END_IDS} ids")
    max_tokens = generation.count("max_new_tokens") if "max_new_tokens" in generation else None
    return GenerationDefaults(sampling, max_tokens, frozenset(end_ids))


def with_overrides(
    defaults: GenerationDefaults, overrides: Mapping[str, Any], *, keeps_own: bool
) -> GenerationDefaults:
    """The operator's sampling defaults over the model's own, or in their place. The end tokens stay."""
    flag = "--override-generation-config"
    for name, value in overrides.items():
        if name not in _SAMPLING_FIELDS:
            raise StartupError(f"{flag} takes {', '.join(_SAMPLING_FIELDS)}; leave out {name}")
        if type(value) not in (int, _SAMPLING_FIELDS[name]):
            raise StartupError(f"{flag}: {name} must be a {'whole ' if _SAMPLING_FIELDS[name] is int else ''}number")
    try:
        SamplingParams(**overrides)
    except InvalidParameterError as error:
        raise StartupError(f"{flag}: {error}") from None
    if not keeps_own:
        defaults = replace(defaults, sampling={}, max_tokens=None)
    return replace(defaults, sampling={**defaults.sampling, **overrides})
