"""What a draft model shares with the model: block tables, block copies and threads."""

from slotserve.backends import Speculation
from slotserve.backends.model import Decoder
from slotserve.sampling import SamplingParams
from slotserve.server.contract.rig import complete
from slotserve.server.engine import Job
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu, running_engine
from tests.support.plain import save_plain


async def test_a_draft_copies_the_blocks_of_the_group_that_it_follows(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model", "gemma3_text", **FAMILIES["gemma3_text"])
    save_plain(tmp_path / "draft", vocab_size=203)
    copied, copy_blocks = {}, Decoder.copy_blocks

    def recording(decoder, copies):
        model = "target" if len(decoder.layers) == 3 else "draft"
        for group, source, target in copies.tolist():
            if decoder.block_bytes[group]:  # it has layers in that group
                copied.setdefault((model, decoder.windows[group].size), []).append((source, target))
        copy_blocks(decoder, copies)

    monkeypatch.setattr(Decoder, "copy_blocks", recording)
    speculation = Speculation("draft", tmp_path / "draft")
    async with running_engine(cpu(), tmp_path / "model", speculation=speculation, kv_cache_tokens=256) as engine:
        for first in range(3):  # the two groups free their blocks in different orders, and so drift apart
            for last in (1, 2):
                prompt = [*range(first, first + 150), last]
                await complete(engine, Job(prompt, SamplingParams(max_tokens=2), shared_tokens=150))
    assert copied["target", 20] != copied["target", None]
    assert copied["draft", None] == copied["target", None]


async def test_a_cpu_draft_runs_on_the_models_threads(tmp_path):
    backend, model = cpu(), save_plain(tmp_path)
    async with running_engine(backend, model, speculation=Speculation("draft", model), threads=2):
        target, draft = (runner.model.ops for runner in backend.loaded.runners)
        assert draft is not target
        assert draft.library is target.library
