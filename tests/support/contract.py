from slotserve.backends import LoadConfig
from slotserve.server.contract import verify_backend


async def assert_contract(backend, model, *, skipped=(), reference_model=None, **config):
    """No check fails, and none is skipped but those named, and the long context where the limits rule it out."""
    report = await verify_backend(backend, LoadConfig(model=model, **config), reference_model=reference_model)
    assert {check.name: check.detail for check in report.failures} == {}
    skips = {check.name: check.detail for check in report.checks if check.outcome == "skip"}
    assert {name for name, why in skips.items() if not why.startswith("the limits allow no")} == set(skipped), skips


async def assert_real_weights_agree(backend, real_model, **config):
    """The clauses that a real model's depth and vocabulary bear on. A tiny model takes the rest far more quickly."""
    config = LoadConfig(model=real_model, max_model_len=512, **config)
    report = await verify_backend(backend, config, only=["agreement", "mixed batch", "cache reuse"])
    assert [check for check in report.checks if check.outcome != "pass"] == []
    return report
