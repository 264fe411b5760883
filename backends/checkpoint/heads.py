"""Finds a head that a checkpoint was trained to answer with, and that serving it would leave unused."""

import re
from pathlib import Path

from .config import read_config
from .sentence import SENTENCE_CONFIG, other_sentence_kind
from .side_models import is_side_model
from .weights import tensor_names

SETFIT_CONFIG = "config_setfit.json"

# By the name of the model's class, in the order in which they are tried.
_TASK_HEADS = {
    r"Reward|ValueHead|ForScore": "reward",
    r"ForTokenClassification": "token classification",
    r"For\w*Classification": "sequence classification",
    r"ForQuestionAnswering": "question answering",
    r"ForMultipleChoice": "multiple choice",
    r"ForNextSentencePrediction": "next-sentence",
    r"ForRanking|ForRetrieval|ColBERT": "ranking",
}
_MASKED = re.compile(r"(ForMaskedLM|ForPreTraining)$")
_GENERATING = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)$")
_BARE = re.compile(r"(?!.*For[A-Z]).*Model$")

_HEAD_TENSOR = re.compile(r"(classifier|pre_classifier|score|qa_outputs|v_head|value_head|reward_head|linear)\.")
_BODY_TENSOR = re.compile(r"(model|embeddings|encoder|transformer|pooler|final_norm)\.|lm_head\.weight$")


def task_head(folder: Path) -> str | None:
    """Describes a head that gives labels, scores, spans or sparse vectors, if the checkpoint has one."""
    if kind := other_sentence_kind(folder):
        return f"the head of a {kind} (model_type in {SENTENCE_CONFIG})"
    if (folder / SETFIT_CONFIG).exists():
        return f"a SetFit classification head ({SETFIT_CONFIG})"
    for name in _classes(folder):
        for pattern, task in _TASK_HEADS.items():
            if re.search(pattern, name):
                return f"a {task} head ({name})"
    if not _says_how_to_embed(folder):
        for name in tensor_names(folder):
            if _HEAD_TENSOR.match(name):
                return f"a task head (tensor {name})"
    return None


def other_head(folder: Path, *, encoder: bool) -> str | None:
    """Describes any other head that the shared model would not run: a masked model's, or one of an unknown class."""
    if _says_how_to_embed(folder):  # embedding models often keep the class and the head that they were tuned from
        return None
    classes = _classes(folder)
    for name in classes:
        if _MASKED.search(name):
            return f"a masked-language head ({name})"
        if _GENERATING.search(name):
            if encoder:
                return f"a language-model head on an encoder ({name})"
        elif not _BARE.match(name):
            return f"whatever head its own class adds ({name})"
    if not classes:
        for name in tensor_names(folder):
            if not (_BODY_TENSOR.match(name) or is_side_model(name)):
                return f"a head (tensor {name})"
    return None


def _classes(folder: Path) -> list[str]:
    return list(read_config(folder).get("architectures", list[str], []))


def _says_how_to_embed(folder: Path) -> bool:
    return (folder / "modules.json").exists()
