import functools

import pytest
import torch

from tests.support.checkpoints import FAMILIES, save_tiny


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's folder and oracle. With 6 heads, 2 KV heads and 6 experts, it splits in 2 or in 6."""

    @functools.cache
    def make(family, **changes):
        config = {**FAMILIES[family], "intermediate_size": 96, **changes}
        if "num_experts" in config:
            config["moe_intermediate_size"] = 24
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny(folder, family, **config)

    return make
