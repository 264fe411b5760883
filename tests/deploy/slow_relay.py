"""The long form of a test in test_relay.py. Most of its time goes to starting workers."""

from tests.deploy.test_relay import kill_under_load
from tests.support.plain import save_plain


async def test_no_client_notices_twenty_killed_workers(tmp_path):
    await kill_under_load(save_plain(tmp_path), 20)
