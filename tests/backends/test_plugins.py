import re
import shutil
import subprocess
import sys

import pytest

from tests.support.http import COMPLETIONS, connect
from tests.support.processes import ROOT, run_command, server_process


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which an outside package, with one sound backend and one broken, is installed."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests/plugin", folder / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "site", source], check=True)
    return {"PYTHONPATH": folder / "site"}


async def test_an_outside_backend_is_chosen_by_the_variable_and_streams(installed, tiny_model):
    env = {**installed, "SLOTSERVE_BACKEND": "parrot", "SLOTSERVE_PARROT_SKIP": 1, "SLOTSERVE_MODEL": tiny_model}
    with server_process(env=env) as server:
        async with connect(server.url) as api:
            chunks = await api.stream(COMPLETIONS, prompt="one two three four", max_tokens=3)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " two three four"


def test_a_broken_plugin_is_listed_and_harms_no_other(installed, tiny_model):
    listing = run_command("backends", env=installed).stdout
    assert re.search(r"^broken +unusable +.*No module named 'slotserve_parrot_missing'", listing, re.M)
    assert re.search(r"^cpu +usable +\w+ kernels", listing, re.M)
    assert re.search(r"^parrot +usable +repeats the prompt", listing, re.M)
    with server_process(tiny_model, env=installed) as server:
        assert "the best that can run here" in server.log


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--backend", "broken"], "backend 'broken' cannot run here: the plugin is broken"),
        (["--backend", "parot"], "no backend is called 'parot'; installed: "),
        (
            ["--backend", "parrot", "--backend-option", "skpi=1"],
            "no option 'skpi' (SLOTSERVE_PARROT_SKPI); it has: skip",
        ),
        (["--backend", "parrot", "--backend-option", "skip=few"], "'few' is not valid"),
    ],
)
def test_a_bad_choice_is_one_line(installed, tiny_model, arguments, problem):
    result = run_command("serve", tiny_model, *arguments, env=installed)
    assert result.returncode == 1
    assert problem in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
