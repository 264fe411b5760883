import pytest

from tests.support.http import connect


@pytest.fixture
async def api(real_server):
    async with connect(real_server.url) as api:
        yield api
