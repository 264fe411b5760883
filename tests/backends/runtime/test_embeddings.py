import numpy as np
import openai
import pytest
import torch
import transformers
from openai.types import CreateEmbeddingResponse
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from slotserve.server.service.hub import resolve_model
from tests.support.checkpoints import add_text_files, save_tiny
from tests.support.encoders import save_encoder
from tests.support.http import COMPLETIONS, serving
from tests.support.strict import validated

MINILM, EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings"
TEXTS = ["A cat sat on the mat.", "Ünïcode, 中文 and 🙂", "word " * 120, "a"]


async def vectors(api, texts=TEXTS, **body):
    return np.array([entry["embedding"] for entry in (await api.post(EMBEDDINGS, input=texts, **body))["data"]])


async def test_minilm_matches_sentence_transformers(backend):
    oracle, texts = SentenceTransformer(str(resolve_model(MINILM))), [*TEXTS, ""]
    async with (
        serving(MINILM, backend(), kv_cache_tokens=2048) as api,
        openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="none") as client,
    ):
        np.testing.assert_allclose(await vectors(api, texts), oracle.encode(texts), atol=1e-5)
        as_base64 = await client.embeddings.create(model=MINILM, input=texts)
        np.testing.assert_allclose([entry.embedding for entry in as_base64.data], oracle.encode(texts), atol=1e-5)

        long = "Many different words follow here. " * 80
        assert "truncate_prompt_tokens" in (await api.error(EMBEDDINGS, input=long))["message"]
        np.testing.assert_allclose(
            (await vectors(api, long, truncate_prompt_tokens=-1))[0], oracle.encode(long), atol=1e-5
        )


async def test_the_request_surface():
    async with serving(MINILM) as api:
        reply = validated(CreateEmbeddingResponse, await api.post(EMBEDDINGS, input=["hello world", "hi"]))
        assert reply.usage.prompt_tokens == 7
        assert (await vectors(api, [101, 7592, 2088, 102]))[0].tolist() == reply.data[0].embedding
        (short,) = await vectors(api, "hi", dimensions=8)
        assert np.linalg.norm(short) == pytest.approx(1)
        for param, value in (("dimensions", 385), ("input", []), ("input", [10**6]), ("encoding_format", "hex")):
            assert (await api.error(EMBEDDINGS, **{"input": "hi", param: value}))["param"] == param
        assert "only embeddings" in (await api.error(COMPLETIONS, prompt="hi"))["message"]


def save_sentence_model(folder, base, *after):
    first = modules.Transformer(str(base), max_seq_length=200)
    model = SentenceTransformer(modules=[first, *after], prompts={"query": "Find: "}, default_prompt_name="query")
    model.save(str(folder))
    return model.float()


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta"])
async def test_encoder_families_with_dense_layers(tmp_path, family):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 36,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
        "intermediate_size": 50,
        "hidden_dim": 50,
    }
    config = transformers.AutoConfig.for_model(family, vocab_size=30522, initializer_range=0.3, pad_token_id=0, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(resolve_model(MINILM)).save_pretrained(tmp_path / "base")
    oracle = save_sentence_model(
        tmp_path / "model", tmp_path / "base", modules.Pooling(36, ("cls", "max")), modules.Dense(72, 10)
    )
    async with serving(tmp_path / "model") as api:
        np.testing.assert_allclose(await vectors(api), oracle.encode(TEXTS, batch_size=1), atol=1e-4)


async def test_embedding_gemma_with_its_dense_layers(tmp_path):
    save_encoder(tmp_path / "base", "gemma3_text", vocab_size=30522)
    transformers.AutoTokenizer.from_pretrained(resolve_model(MINILM)).save_pretrained(tmp_path / "base")
    dense = (modules.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((48, 96), (96, 48)))
    oracle = save_sentence_model(tmp_path, tmp_path / "base", modules.Pooling(48), *dense, modules.Normalize())
    async with serving(tmp_path) as api:
        np.testing.assert_allclose(await vectors(api), oracle.encode(TEXTS, batch_size=1), atol=1e-5)


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "weightedmean"])
async def test_decoder_checkpoints_follow_their_settings(tmp_path, tiny_model, mode):
    oracle = save_sentence_model(tmp_path, tiny_model, modules.Pooling(72, mode), modules.Normalize())
    oracle[0].modality_config.pop("message", None)  # plain texts, and not chat turns
    async with serving(tmp_path, max_num_batched_tokens=32) as api:
        for _ in range(2):  # the second time, from the prefix cache where that is sound
            np.testing.assert_allclose(await vectors(api), oracle.encode(TEXTS, batch_size=1), atol=1e-4)


async def test_a_plain_decoder_embeds_only_when_told_to(tiny_model):
    tokens = torch.arange(5, 50)[None]
    state = transformers.AutoModel.from_pretrained(tiny_model)(tokens).last_hidden_state[0, -1].detach()
    async with serving(tiny_model, task="embed") as api:
        np.testing.assert_allclose((await vectors(api, tokens.tolist()))[0], state / state.norm(), atol=1e-5)
    async with serving(tiny_model) as api:
        assert "gives no embeddings" in (await api.error(EMBEDDINGS, input="hi"))["message"]


async def test_a_windowed_model_that_pools_whole_prompts_shrinks_its_context_and_not_its_chunks(tmp_path, tiny_model):
    save_tiny(tmp_path / "base", "mistral", vocab_size=49152, sliding_window=40)
    add_text_files(tmp_path / "base", tiny_model)
    save_sentence_model(tmp_path / "model", tmp_path / "base", modules.Pooling(72, "mean"))
    async with serving(tmp_path / "model", kv_cache_tokens=128) as api:
        assert len(await vectors(api, [[5] * 128, [5]])) == 2
        await api.error(EMBEDDINGS, input=[5] * 129)
