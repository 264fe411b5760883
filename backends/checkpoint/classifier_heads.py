"""Each family's layers from a pooled hidden state to the labels' logits."""

import math
from collections.abc import Callable

import numpy as np

from .container import Weights
from .fields import Fields
from .sentence import Floats

Head = Callable[[Floats], Floats]
HeadReader = Callable[[Weights, Fields, int], Head]  # of the config, and the number of labels


def score_head(weights: Weights, config: Fields, labels: int) -> Head:
    """A decoder's."""
    return _linear(weights, "score", labels)


def answer_head(weights: Weights, answers: tuple[int, ...]) -> Head:
    """The logit of the first token, less that of any second. Only their rows of the language model's head are read."""
    name = "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
    tokens, size = weights.shape(name)
    if not all(0 <= token < tokens for token in answers):
        raise weights.error(name, f"has no rows for the tokens {answers}, which the reranker answers with")
    parts = ((slice(token, token + 1), slice(0, size)) for token in answers)
    yes, *no = (weights.read(name, tokens, size, part=part).astype(np.float32) for part in parts)
    return _product(yes - sum(no), np.zeros(1, np.float32))


def _two_layers(first: str, activation: Head, second: str) -> HeadReader:
    def read(weights: Weights, config: Fields, labels: int) -> Head:
        hidden, output = _linear(weights, first), _linear(weights, second, labels)
        return lambda state: output(activation(hidden(state)))

    return read


def _modernbert(weights: Weights, config: Fields, labels: int) -> Head:
    if (activation := config.get("classifier_activation", str, "gelu")) not in _MODERNBERT_ACTIVATIONS:
        raise config.error("classifier_activation", f"is {activation!r}; supported: gelu, silu")
    hidden, output = _linear(weights, "head.dense"), _linear(weights, "classifier", labels)
    size, eps = config.count("hidden_size"), config.number("norm_eps", 1e-5)
    gain, bias = weights.read("head.norm.weight", size).astype(np.float32), _bias(weights, "head.norm", size)

    def head(state: Floats) -> Floats:
        state = _MODERNBERT_ACTIVATIONS[activation](hidden(state))
        return output((state - state.mean()) / np.sqrt(state.var() + eps) * gain + bias)

    return head


def _linear(weights: Weights, name: str, outputs: int | None = None) -> Head:
    """It is square, unless it has that many `outputs`."""
    inputs = weights.shape(f"{name}.weight")[-1]
    matrix = weights.read(f"{name}.weight", outputs or inputs, inputs)
    return _product(matrix.astype(np.float32), _bias(weights, name, len(matrix)))


def _bias(weights: Weights, name: str, size: int) -> Floats:
    stored = weights.read(f"{name}.bias", size) if f"{name}.bias" in weights else np.zeros(size)
    return stored.astype(np.float32)


def _product(matrix: Floats, bias: Floats) -> Head:
    # Not `@`, whose BLAS threads would go on spinning on the cores that the next step needs.
    return lambda state: np.einsum("oi,i->o", matrix, state) + bias


_MODERNBERT_ACTIVATIONS: dict[str, Head] = {
    "gelu": lambda state: state * np.array([1 + math.erf(x) for x in (state / math.sqrt(2)).tolist()]) / 2,
    "silu": lambda state: state * (1 + np.tanh(state / 2)) / 2,
}
_ROBERTA = _two_layers("classifier.dense", np.tanh, "classifier.out_proj")
ENCODER_HEADS: dict[str, HeadReader] = {
    "bert": _two_layers("pooler.dense", np.tanh, "classifier"),
    "distilbert": _two_layers("pre_classifier", lambda state: np.maximum(state, 0), "classifier"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": _ROBERTA,
    "modernbert": _modernbert,
}
