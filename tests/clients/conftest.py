import os
import subprocess

import pytest

from tests.clients.environment import installed_python

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture(scope="session")
def run_client(tmp_path_factory):
    """Runs Python among the clients. It inherits no keys, proxies or caches, and so has only what a test gives it."""
    python, home = installed_python(), tmp_path_factory.mktemp("home")
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    env = {**inherited, **OFFLINE, "HOME": str(home), "PYTHONUTF8": "1"}

    def run(*arguments, cwd=home):
        line = [python, *map(str, arguments)]
        result = subprocess.run(line, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    return run
