"""The release that the stand-in plays, its recorded signatures, and the faults that a test can ask for."""

import json
import os
import threading
from inspect import Parameter, Signature
from pathlib import Path
from types import SimpleNamespace

VERSION = os.environ["TENSORRT_LLM_STANDIN_VERSION"]
SERIES = VERSION[:3]
_RECORD = json.loads(Path(__file__).with_name("signatures.json").read_text())

loads = []  # the arguments of each LLM() or from_dir()
cores = []
jobs = []
dropped = set()  # parameters to drop, beyond those that the sampler drops anyway
fail_prompt = None  # a request with this prompt fails after its second token
die_prompt = None  # this one takes the executor with it
stalled = False  # nothing is generated, as after a worker is killed
broken = False  # the GPU has a fault, and every request fails as a bad one would
breaks_on = None  # a function of a job; the first for which it is true breaks the GPU
cache_tokens = 10**9  # what the GPU's memory holds
start_error = None  # what a worker raises as it starts
spawns_worker = False  # whether a process plays the MPI worker
workers = []
calls_return = threading.Event()  # while it is clear, calls into the library block
calls_return.set()


def recorded(name):
    return {**_RECORD["both"].get(name, {}), **_RECORD.get(SERIES, {}).get(name, {})}


def bind(name, args, kwargs):
    parameters, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for key, default in recorded(name).items():
        if key == "*":
            kind = Parameter.KEYWORD_ONLY
        else:
            parameters.append(Parameter(key, kind, default=Parameter.empty if default == "required" else default))
    bound = Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


class Record:
    """Takes the arguments recorded under its name, and no others."""

    recorded_as = None

    def __init_subclass__(cls):
        cls.model_fields = recorded(cls.recorded_as or cls.__name__)

    def __init__(self, *args, **kwargs):
        vars(self).update(vars(bind(self.recorded_as or type(self).__name__, args, kwargs)))
        self.check()

    def check(self):
        pass


def require(holds, problem, error=ValueError):
    if not holds:
        raise error(problem)


def plain(value, kind):
    """The bindings take no NumPy scalars."""
    return type(value) is kind


def check_cpp_ranges(config):
    rules = {
        "top_k": lambda value: plain(value, int) and 0 <= value < 2**31,
        "top_p": lambda value: 0 < value <= 1,
        "min_p": lambda value: 0 <= value <= 1,
        "temperature": lambda value: value >= 0,
        "seed": lambda value: plain(value, int) and 0 <= value < 2**64,
        "repetition_penalty": lambda value: value > 0,
        "min_tokens": lambda value: value >= 0,
    }
    for name, rule in rules.items():
        value = getattr(config, name)
        require(value is None or rule(value), f"Assertion failed: {name} = {value}\n1 0x7f00 stack", RuntimeError)
