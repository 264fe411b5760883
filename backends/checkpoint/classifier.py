"""A checkpoint that answers with a logit for each label: a classifier, a cross-encoder or a decoder reranker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .classifier_heads import ENCODER_HEADS, Head, answer_head, score_head
from .config import read_config
from .fields import Fields
from .sentence import (
    SENTENCE_CONFIG,
    Floats,
    Module,
    SentenceSettings,
    max_length_of,
    other_sentence_kind,
    read_modules,
)
from .weights import open_weights

MAX_LABELS = 2**16


def _sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _softmax(logits: Floats) -> Floats:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits)))


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": np.asarray,
    "Sigmoid": _sigmoid,
    "Softmax": _softmax,
    "Tanh": np.tanh,
}
_PROBLEMS = {
    "regression": "Identity",
    "single_label_classification": "Softmax",
    "multi_label_classification": "Sigmoid",
}


@dataclass(frozen=True, kw_only=True)
class Classifier(SentenceSettings):
    """Its `pool` gives the logits. The head is small, so it runs on the host, in float32."""

    folder: Path
    family: str
    labels: tuple[str, ...]
    score_activation: Callable[[Floats], Floats]  # of a pair's logit, as sentence-transformers has it
    label_activation: Callable[[Floats], Floats]  # from logits to probabilities
    answers: tuple[int, ...] = ()  # where a language model's head judges: the token for yes, and any for no
    padding: int | None = None  # a decoder's head reads the last token that is not this one

    def pool(self, states: Floats) -> NDArray[np.float32]:
        return np.asarray(self._head(super().pool(states)), np.float32)

    @cached_property
    def _head(self) -> Head:
        with open_weights(self.folder) as weights:
            if self.answers:
                return answer_head(weights, self.answers)
            return ENCODER_HEADS.get(self.family, score_head)(weights, read_config(self.folder), len(self.labels))


def read_classifier(folder: Path, task: str) -> Classifier | None:
    """None unless the model is to classify, by its files or by the operator's `task`."""
    if task in ("generate", "embed") or not (task == "classify" or _says_it_classifies(folder)):
        return None
    config = read_config(folder)
    family = config.get("model_type", str)
    is_encoder = family in ENCODER_HEADS
    modules = read_modules(folder, "CrossEncoder") or []
    if (kinds := [module.kind for module in modules]) not in ([], ["Transformer"], ["Transformer", "LogitScore"]):
        raise CheckpointError(f"{folder / 'modules.json'}: has {', '.join(kinds)}; supported: Transformer, LogitScore")
    answers = () if is_encoder else _answers(folder, config, modules)
    labels = ("yes",) if answers else _labels(config)
    mode = config.get("classifier_pooling", str, "cls") if family == "modernbert" else "cls"
    if mode not in ("cls", "mean"):
        raise config.error("classifier_pooling", f"is {mode!r}; supported: cls, mean")
    for_scores = _score_activation(folder, config)
    for_labels = _PROBLEMS.get(config.get("problem_type", str, ""), "Softmax") if len(labels) > 1 else for_scores
    return Classifier(
        modes=(mode if is_encoder else "lasttoken",),
        max_length=max_length_of(folder),
        folder=folder,
        family=family,
        labels=labels,
        score_activation=_ACTIVATIONS[for_scores],
        label_activation=_ACTIVATIONS[for_labels],
        answers=answers,
        padding=None if is_encoder or answers else config.get("pad_token_id", int, None),
    )


def _says_it_classifies(folder: Path) -> bool:
    config = read_config(folder)
    if "AutoModelForSequenceClassification" in config.section("auto_map"):  # its own code may have any head
        return False
    if kind := other_sentence_kind(folder):
        return kind == "CrossEncoder"
    return _has_classifier_class(config) and not (folder / "modules.json").exists()


def _has_classifier_class(config: Fields) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures", list[str], []))


def _labels(config: Fields) -> tuple[str, ...]:
    names = config.get("id2label", dict[str, Any], {})
    if (count := len(names) or config.count("num_labels", 2)) > MAX_LABELS:
        raise config.error("id2label", f"has {count} labels, over the limit of {MAX_LABELS}")
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _score_activation(folder: Path, config: Fields) -> str:
    places = (
        (Fields.read(folder / SENTENCE_CONFIG, optional=True), "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for fields, name in places:
        if name in fields:
            if (activation := str(fields.get(name, str)).rpartition(".")[2]) not in _ACTIVATIONS:
                raise fields.error(name, f"is {activation}; supported: {', '.join(_ACTIVATIONS)}")
            return activation
    return "Sigmoid"


def _answers(folder: Path, config: Fields, modules: list[Module]) -> tuple[int, ...]:
    """The tokens whose logits make the score, or none for a decoder that has a head of its own."""
    if modules and modules[-1].kind == "LogitScore":
        named = Fields.read(folder / modules[-1].path / "config.json")
        yes, no = named.get("true_token_id", int), named.get("false_token_id", int, None)
        return (yes,) if no is None else (yes, no)
    if _has_classifier_class(config) and "classifier_from_token" not in config:
        return ()
    tokenizer = Fields.read(folder / "tokenizer.json").section("model")
    vocabulary = tokenizer.get("vocab", dict[str, int])
    words = config.get("classifier_from_token", tuple[str, str], ("no", "yes"))[::-1]
    if missing := [word for word in words if word not in vocabulary]:
        raise tokenizer.error("vocab", f"has no token {missing[0]!r}, which a reranker answers with")
    return tuple(vocabulary[word] for word in words)
