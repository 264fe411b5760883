"""Records a release. From the root of this checkout, with the release installed in editable mode:

    git worktree add ../release COMMIT
    python -m venv ../release/.venv
    ../release/.venv/bin/pip install --editable ../release pyyaml
    ../release/.venv/bin/python -m tests.release.record

First see the tests pass on that release, so that its record keeps all that the last one did. Then give its new flags a
sample in flags.py and its new routes and fields a request in exchanges.py; the tests name any that lack one.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from . import exchanges, flags, names, seeded
from .facts import RECORDED

# These change the first norm by about 1e-4, far more than another processor's rounding does.
_NUDGES = ({"rms_norm_eps": 0.8e-5}, {"rms_norm_eps": 1.2e-5})


def record(folder):
    tokens = asyncio.run(seeded.answers(folder / "seeded"))
    for index, nudge in enumerate(_NUDGES):
        nudged = asyncio.run(seeded.answers(folder / f"nudged{index}", **nudge))
        if close := [name for name in tokens if nudged[name] != tokens[name]]:
            raise SystemExit(f"too near a tie to hold on every processor, so change their seeds or prompts: {close}")
    parts = {
        **exchanges.observe(folder),
        "flags": flags.flags(),
        "python": names.python_names(),
        "options": names.backend_options(),
        "chart": names.chart_values(),
        "chart_examples": names.chart_examples(),
        "tokens": tokens,
    }
    for part, content in parts.items():
        lines = [f"{json.dumps(name)}: {json.dumps(content[name], default=sorted)}" for name in sorted(content)]
        (RECORDED / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"recorded {names.CHECKOUT}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
