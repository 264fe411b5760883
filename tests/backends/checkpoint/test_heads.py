"""A checkpoint whose head would go unused is refused, unless `--task` asks for what lies beneath."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SparseEncoder

from slotserve.backends import Capability, StartupError
from tests.support.checkpoints import SHAPE, add_text_files, edit_json
from tests.support.engines import cpu, generate, running_engine
from tests.support.plain import save_plain

ENCODER = {"vocab_size": 1000, "hidden_size": 36, "num_attention_heads": 3, "num_hidden_layers": 1, "hidden_dim": 50}
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta"]
HEADS = {
    "SequenceClassification": "sequence classification",
    "TokenClassification": "token classification",
    "QuestionAnswering": "question answering",
    "MultipleChoice": "multiple choice",
    "MaskedLM": "masked-language",
}
CASES = [
    *((family, head) for family in ENCODERS for head in HEADS),
    *((family, head) for family in ("llama", "qwen3") for head in list(HEADS)[:3]),
]


def save(folder, family, head=""):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(ENCODER if family in ENCODERS else SHAPE))
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
    model.save_pretrained(folder)
    return model.eval()


def add_modules(folder):
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))


async def refusal(folder, backend=None):
    with pytest.raises(StartupError, match="--task embed") as caught:
        async with running_engine(backend or cpu(), folder):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def embeds(folder, **config):
    async with running_engine(cpu(), folder, kv_cache_tokens=64, **config) as engine:
        return Capability.POOLING in engine.limits.capabilities


@pytest.mark.parametrize(("family", "head"), CASES)
async def test_a_head_is_named_by_its_class_or_else_by_its_tensors(tmp_path, family, head):
    model = save(tmp_path, family, head)
    if head != "SequenceClassification":  # which is served
        assert f"a {HEADS[head]} head ({type(model).__name__})" in await refusal(tmp_path)
    edit_json(tmp_path / "config.json", remove=["architectures"])
    assert "head (tensor " in await refusal(tmp_path)


@pytest.mark.parametrize("family", ["bert", "llama"])
async def test_task_embed_gives_the_states_beneath_the_head(tmp_path, family):
    model = save(tmp_path, family, "SequenceClassification")
    states = model.base_model(torch.arange(5, 20)[None]).last_hidden_state[0].detach()
    expected = states.mean(0) if family == "bert" else states[-1]
    async with running_engine(cpu(), tmp_path, task="embed", kv_cache_tokens=64) as engine:
        vector = (await generate(engine, range(5, 20))).vector
    np.testing.assert_allclose(vector, expected / expected.norm(), atol=1e-5)


@pytest.mark.parametrize("name", ["Qwen2ForRewardModel", "LlamaRewardModel", "LlamaForEmbeddingLM", "HF_ColBERT"])
async def test_a_class_from_the_models_own_code(tmp_path, name):
    assert f"({name})" in await refusal(save_plain(tmp_path, architectures=[name]))
    assert not await embeds(tmp_path, task="generate")


async def test_a_value_head_beside_the_language_models(tmp_path):
    file = save_plain(tmp_path) / "model.safetensors"
    save_file({**load_file(file), "v_head.summary.weight": np.ones((1, 72), np.float32)}, file)
    assert "v_head.summary.weight" in (said := await refusal(tmp_path))
    assert "--task generate" in said
    assert not await embeds(tmp_path, task="generate")


@pytest.mark.parametrize("kind", [CrossEncoder, SparseEncoder])
async def test_sentence_transformers_other_kinds(tmp_path, kind):
    save(tmp_path / "base", "bert", "SequenceClassification" if kind is CrossEncoder else "MaskedLM")
    add_text_files(tmp_path / "base", save_plain(tmp_path / "text"))
    edit_json(
        tmp_path / "base/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", pad_token="<|im_end|>"
    )
    kind(str(tmp_path / "base")).save_pretrained(str(tmp_path / "model"), create_model_card=False)
    if kind is SparseEncoder:
        assert "the head of a SparseEncoder" in await refusal(tmp_path / "model")
    assert await embeds(tmp_path / "model", task="embed")


async def test_modules_json_excuses_a_language_models_head_and_no_classifier(tmp_path):
    save(tmp_path, "bert", "MaskedLM")
    add_modules(tmp_path)
    for name in ("BertForMaskedLM", "BertForPreTraining", "BertForCL", None):
        edit_json(tmp_path / "config.json", architectures=name and [name])
        assert await embeds(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertForSequenceClassification"])
    assert "sequence classification" in await refusal(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertModel"])
    (tmp_path / "config_setfit.json").write_text("{}")
    assert "SetFit" in await refusal(tmp_path)


@pytest.mark.parametrize("family", ENCODERS)
async def test_a_bare_encoder_embeds_even_undeclared(tmp_path, family):
    save(tmp_path, family)
    edit_json(tmp_path / "config.json", remove=["architectures"])
    assert await embeds(tmp_path)


async def test_a_bare_encoder_may_keep_the_tensors_of_its_pretraining(tmp_path):
    save(tmp_path, "bert", "MaskedLM")
    edit_json(tmp_path / "config.json", architectures=["BertModel"])
    assert await embeds(tmp_path)


async def test_a_models_own_code_earns_a_warning_only_where_it_embeds(tmp_path, caplog):
    save_plain(tmp_path, architectures=None, auto_map={"AutoModel": "modeling.LlamaModel"})
    assert not await embeds(tmp_path)
    assert "auto_map" not in caplog.text
    add_modules(tmp_path)
    assert await embeds(tmp_path)
    assert "auto_map" in caplog.text
