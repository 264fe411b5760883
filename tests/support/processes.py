"""`slotserve` as a user runs it: a process of its own, on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = (sys.executable, "-m", "slotserve.server")


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_for_log(self, pattern, seconds=180):
        deadline = time.monotonic() + seconds
        while True:
            exited = self.process.poll() is not None
            if match := re.search(pattern, self.log):
                return match
            assert not exited, f"the server exited:\n{self.log}"
            assert time.monotonic() < deadline, f"no {pattern!r} in the log:\n{self.log}"
            time.sleep(0.02)


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLOTSERVE_")}
    return {**inherited, **{name: str(value) for name, value in (extra or {}).items()}}


def run_command(*arguments, env=None, command=COMMAND, timeout=180):
    return subprocess.run(
        [*command, *map(str, arguments)], env=environment(env), capture_output=True, text=True, timeout=timeout
    )


@contextmanager
def server_process(*arguments, env=None, command=COMMAND, ready=True):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        line = [*command, "serve", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(line, env=environment(env), cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        try:
            server = ServerProcess(process, Path(log.name))
            server.url = server.wait_for_log(r"listening on (https?://[^,]+),")[1]
            if ready:
                server.wait_for_log("ready: ")
            yield server
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()
