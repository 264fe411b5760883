"""What the command line makes of each flag and variable. Run as a module, since `main` sets up its whole process."""

import contextlib
import io
import json
import os
import re
import sys
from unittest import mock

from slotserve.server import cli
from slotserve.server.settings import ServeSettings, VerifySettings
from tests.support.processes import ROOT, run_command

# None is a default, and no two numbers are alike. A list is given by repeating the flag, and True is a switch.
_MODEL = {
    "backend": "torch",
    "backend-option": ["device=cpu", "triton=false"],
    "dtype": "bfloat16",
    "threads": "3",
    "max-num-seqs": "5",
    "max-num-batched-tokens": "70",
    "max-model-len": "900",
    "kv-cache-tokens": "1100",
    "task": "generate",
    "quantization": "int8",
    "attention-window": "130",
    "sink-tokens": "4",
    "gpu-weights-percent": "0.5",
    "speculative": "draft:small",
    "max-draft-tokens": "7",
    "lora-modules": ["a=./a", "b=./b"],
    "lora-dir": "adapters",
    "tensor-parallel-size": "2",
    "pipeline-parallel-size": "6",
    "enable-expert-parallel": True,
}
SAMPLES = {
    "serve": {
        **_MODEL,
        "host": "localhost",
        "port": "0",
        "served-model-name": "name",
        "api-key": ["one", "two"],
        "allowed-origins": ["https://a.example", "*"],
        "max-queue": "17",
        "max-body-bytes": "190000",
        "client-timeout": "2.5",
        "stall-timeout": "23",
        "shutdown-delay": "1.5",
        "drain-timeout": "29",
        "tokenizer": "words",
        "chat-template": "chat.jinja",
        "allow-control-markers": True,
    },
    "verify": {**_MODEL, "reference-model": "reference", "report": "report.json"},
}


class _Built(BaseException):
    """Stops the command once it has read its settings, and so before it loads anything."""


def flags():
    done = run_command(command=[sys.executable, "-m", __name__], env={"PYTHONPATH": python_path(ROOT)})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def python_path(folder):
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


def _listed(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text.getvalue().partition("\n\n")[0])))


def _settings(kind, arguments, variables):
    build = kind.__init__

    def build_and_stop(settings, **values):
        build(settings, **values)
        raise _Built(settings)

    with mock.patch.object(kind, "__init__", build_and_stop), mock.patch.dict(os.environ, variables):
        try:
            cli.main(arguments)
        except _Built as built:
            return [f"{name}={json.dumps(value, default=str)}" for name, value in vars(built.args[0]).items()]
    raise AssertionError(f"{arguments} built no settings")


def _read(command, kind):
    arguments, switched_off, variables = [], [], {"SLOTSERVE_MODEL": "./by-variable"}
    for flag, sample in SAMPLES[command].items():
        if sample is True:
            arguments.append(f"--{flag}")
            switched_off.append(f"--no-{flag}")
            texts = ["true"]
        else:
            texts = sample if isinstance(sample, list) else [sample]
            arguments += [word for text in texts for word in (f"--{flag}", text)]
        variables[f"SLOTSERVE_{flag.upper().replace('-', '_')}"] = " ".join(texts)
    start = [command, "./model"]
    overriding = [*start, "--threads=9", *switched_off, "--lora-modules", "c=./c", "d=./d"]
    return {
        f"{command}, by default": _settings(kind, start, {}),
        f"{command}, by flags": _settings(kind, [*start, *arguments], {}),
        f"{command}, by variables": _settings(kind, [command], variables),
        f"{command}, by flags over variables": _settings(kind, overriding, variables),
    }


if __name__ == "__main__":
    listed = {f"{command} --help": _listed(command) for command in ("serve", "verify", "bench", "backends")}
    read = _read("serve", ServeSettings) | _read("verify", VerifySettings)
    print(json.dumps({"--help": _listed(), **listed, **read}))
