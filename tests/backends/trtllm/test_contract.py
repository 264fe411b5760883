import pytest

from slotserve.backends import LoadConfig
from slotserve.server.contract import verify_backend
from tests.backends.trtllm.driving import trtllm
from tests.backends.trtllm.models import forget_models, save_engine
from tests.support.contract import assert_contract, assert_real_weights_agree

NEVER = {"shaped logprobs", "prompt logprobs"}
PENALTIES = {"repetition_penalty", "frequency_penalty", "presence_penalty"}


async def test_each_route_and_release(route, small):
    _, model, options = route
    await assert_contract(trtllm(**options), model, reference_model=small, skipped=NEVER, max_num_seqs=4)


async def test_the_default_sampler_of_1_2_offers_less(install, small):
    install("1.2")
    await assert_contract(
        trtllm(sampler="torch"), small, skipped=NEVER | PENALTIES | {"min_p", "seeds"}, max_num_seqs=4
    )


async def test_an_engine_without_logits(install, small, tmp_path):
    install("1.2")
    engine = save_engine(tmp_path / "engine", small)
    await assert_contract(trtllm(), engine, reference_model=small, skipped=NEVER | {"top_logprobs", "KL divergence"})


async def test_the_real_model(install, real_model):
    install("1.3")
    report = await assert_real_weights_agree(trtllm(), real_model, max_num_seqs=2)
    forget_models()
    assert 0 < report.largest_logprob_error < 2e-3  # the checkpoint is bfloat16, but the stand-in computes in float32


@pytest.mark.parametrize("name", ["top_p", "top_k"])
async def test_it_fails_on_a_runtime_that_drops_a_parameter(install, small, name):
    install("1.3").dropped.add(name)
    report = await verify_backend(trtllm(), LoadConfig(model=small), only=[name])
    assert [check.name for check in report.failures] == [name]
