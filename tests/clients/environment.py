"""The clients' own environment, since they hold click and multidict below the versions that the server gets.

It lies over the tests' environment, and so reuses torch and transformers. `python -m tests.clients.environment`
builds it ahead of a run.
"""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "clients"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def installed_python():
    python, stamp, outer = FOLDER / "bin" / "python", FOLDER / "installed", sysconfig.get_path("purelib")
    torch = f"torch=={version('torch')}"  # so that pip fails rather than fetch a CUDA build
    wanted = "\n".join([sys.version, outer, torch, REQUIREMENTS.read_text()])
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(FOLDER, clear=True, symlinks=True)
        (next(FOLDER.glob("lib/*/site-packages")) / "outer.pth").write_text(outer)
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--requirement", REQUIREMENTS, torch]
        subprocess.run(install, check=True, timeout=900)
        stamp.write_text(wanted)
    return python


if __name__ == "__main__":
    print(installed_python())
