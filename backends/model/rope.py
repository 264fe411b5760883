"""Rotary position embeddings: a config's scaling rule, turned into a table of cosines and sines."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import Fields

Floats = NDArray[np.float32]

_ROWS_AT_ONCE = 1024  # a table can take 0.5 GB, and working it out whole would take as much again, twice over


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each rotated pair
    magnitude: float = 1.0
    max_length: int | None = None  # set where scaling reaches past max_position_embeddings
    short_length: int | None = None  # a context longer than this uses `long_frequencies` throughout
    long_frequencies: tuple[float, ...] = ()
    query_period: int | None = None  # if set, queries grow a step after each this many positions
    query_growth: float = 0.0

    def query_scales(self, length: int) -> Floats:
        """`[length, 1]`."""
        periods = np.arange(length)[:, None] // (self.query_period or length)
        return np.asarray(1 + self.query_growth * np.log1p(periods), np.float32)

    def is_long(self, length: int) -> bool:
        return self.short_length is not None and length > self.short_length

    def table(self, length: int) -> Floats:
        """`[length, 2 * pairs]`: cosines, then sines. Angles round to float32, as they did in training."""
        frequencies = np.array(self.long_frequencies if self.is_long(length) else self.frequencies, np.float32)
        table = np.empty((length, 2 * len(frequencies)), np.float32)
        for start in range(0, length, _ROWS_AT_ONCE):
            end = min(start + _ROWS_AT_ONCE, length)
            angles = np.arange(start, end).astype(np.float32)[:, None] * frequencies
            table[start:end] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.magnitude
        return table


def read_rope(config: Fields, parameters: Fields, head_size: int, theta_field: str = "rope_theta") -> Rope:
    """The rope that a config describes. `parameters` is its `rope_parameters` or the older `rope_scaling`."""
    theta = parameters.number("rope_theta", config.number(theta_field, 10_000.0))
    share = parameters.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    type_field = "type" if "rope_type" not in parameters else "rope_type"
    kind = parameters.get(type_field, str, "default")
    if kind not in _SCALINGS:
        raise parameters.error(type_field, f"is {kind!r}; supported: {', '.join(_SCALINGS)}")
    rotated = head_size if kind == "proportional" else int(head_size * share)
    if rotated % 2 or not 0 < rotated <= head_size:
        raise config.error("head_dim", f"and partial_rotary_factor rotate {rotated} of {head_size} features")
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
    frequencies = np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
    return _SCALINGS[kind](frequencies, parameters.with_defaults(rope_theta=theta, partial_rotary_factor=share), config)


def with_query_growth(rope: Rope, parameters: Fields) -> Rope:
    """Adds Llama 4's scaling of queries by position, where the rope's `parameters` ask for it."""
    if not parameters.get("llama_4_scaling_beta", float, 0):
        return rope
    period = parameters.count("original_max_position_embeddings")
    return replace(rope, query_period=period, query_growth=parameters.number("llama_4_scaling_beta"))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies both queries and keys by, for a context that it stretches by `factor`."""
    return 0.1 * weight * math.log(max(factor, 1)) + 1


def _rope(frequencies: NDArray[np.floating]) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _original_length(parameters: Fields, config: Fields) -> int:
    name = "original_max_position_embeddings"
    return config.count(name, parameters.count(name, config.count("max_position_embeddings")))


def _unscaled(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    return _rope(frequencies)


def _linear(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    return _rope(frequencies / parameters.number("factor"))


def _proportional(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    """Pairs and frequencies are those of a whole head, but the slower pairs stand still."""
    turning = np.arange(len(frequencies)) < int(parameters.number("partial_rotary_factor", 1) * len(frequencies))
    return _rope(frequencies * turning / parameters.number("factor", 1))


def _llama3(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = _original_length(parameters, config) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-6), 0, 1)
    return _rope(frequencies * kept + frequencies / parameters.number("factor") * (1 - kept))


def _yarn(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    original = _original_length(parameters, config)
    pairs = len(frequencies)
    factor = parameters.number("factor", config.count("max_position_embeddings") / original)

    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(original / (turns * 2 * math.pi)) / math.log(parameters.number("rope_theta"))

    first, last = (
        pair_that_turns(parameters.number("beta_fast", 32)),
        pair_that_turns(parameters.number("beta_slow", 1)),
    )
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    upper, lower = parameters.get("mscale", float, 0), parameters.get("mscale_all_dim", float, 0)
    magnitude = (
        yarn_magnitude(factor, upper) / yarn_magnitude(factor, lower) if upper and lower else yarn_magnitude(factor)
    )
    return replace(
        _rope(frequencies * (1 - stretched) + frequencies / factor * stretched),
        magnitude=parameters.number("attention_factor", magnitude),
        max_length=int(original * factor),
    )


def _longrope(frequencies: Floats, parameters: Fields, config: Fields) -> Rope:
    def scaled(name: str) -> tuple[float, ...]:
        factors = np.array(parameters.get(name, list[float]), np.float32)
        if factors.shape != frequencies.shape or not (factors > 0).all():
            raise parameters.error(name, f"must hold {len(frequencies)} positive numbers")
        return tuple((frequencies / factors).tolist())

    original = _original_length(parameters, config)
    factor = parameters.number("factor", config.count("max_position_embeddings") / original)
    magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return Rope(
        scaled("short_factor"),
        magnitude=parameters.number("attention_factor", magnitude),
        short_length=original,
        long_frequencies=scaled("long_factor"),
    )


_SCALINGS: dict[str, Callable[[Floats, Fields, Fields], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it changes nothing within max_position_embeddings, which is as far as we serve it
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
