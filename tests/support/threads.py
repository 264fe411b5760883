"""A fixture for the folders that run torch on tiny models. Importing it into a conftest.py applies it there."""

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These models are too small to gain from more, and torch's threads spin for a core that another holds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
