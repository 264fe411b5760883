import functools

import pytest

from tests.support.checkpoints import save_tiny, settings_for
from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's folder and oracle. With 6 heads, 2 KV heads and 6 experts, it splits in 2 or in 6."""

    @functools.cache
    def make(family, **changes):
        config = settings_for(family, "split") | changes
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny(folder, family, **config)

    return make
