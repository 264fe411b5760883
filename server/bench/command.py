"""The flags of `slotserve bench`, and its table."""

import argparse
import asyncio
import json
import os
import secrets
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .prompt_file import read_prompts
from .workloads import WORKLOADS, Workload

_COLUMNS = ("workload", "output_tok_s", "prompt_tok_s", "ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms")
_SHAPE = ("clients", "requests", "prompt_tokens", "shared_tokens", "output_tokens", "rate", "prompts")
_CUSTOM = Workload("custom", clients=1, requests=32, prompt_tokens=128, output_tokens=128)
_MAX_COUNT = 2**20


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--workload", nargs="+", choices=list(WORKLOADS), help="default: all of them")
    parser.add_argument("--model", help="default: the first model that the server lists")
    parser.add_argument("--api-key", default=os.environ.get("SLOTSERVE_API_KEY", "").partition(" ")[0] or None)
    parser.add_argument("--seed", type=int, help="fixes the prompts (default: new ones, which no prefix cache holds)")
    parser.add_argument("--extra-body", type=_json_object, help="JSON merged into each request; null removes a field")
    parser.add_argument("--timeout", type=float, default=600.0, help="seconds for each request")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each workload, not a table")
    shape = parser.add_argument_group("a load of your own", "With --workload, these change the ones that it names.")
    shape.add_argument(
        "--clients", type=_count, help="requests at once, at most (default: 1, or any number with --rate)"
    )
    shape.add_argument("--requests", type=_count, help="default: 32, twice --clients if that is more, or each prompt")
    shape.add_argument("--prompt-tokens", type=_count, help="about how long a made-up prompt is (default: 128)")
    shape.add_argument("--shared-tokens", type=_count, help="about how long a system prompt that all share is")
    shape.add_argument("--output-tokens", type=_count, help="for a prompt that gives no length (default: 128)")
    shape.add_argument("--rate", type=_rate, help="requests a second, arriving at random")
    shape.add_argument("--prompts", type=read_prompts, metavar="FILE", help='JSON Lines, with "prompt" or "messages"')


def run(flags: argparse.Namespace) -> None:
    from .load import LoadError, measure

    if not flags.url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"URL must start with http:// or https://, and is {flags.url!r}")
    seed = secrets.randbelow(10**6) if flags.seed is None else flags.seed
    workloads = _workloads(flags)
    if not flags.json:
        print(*(f"{column:>12}" for column in _COLUMNS))
    for workload in workloads:
        measurement = measure(
            flags.url,
            workload,
            model=flags.model,
            seed=seed,
            extra_body=flags.extra_body,
            api_key=flags.api_key,
            seconds_per_request=flags.timeout,
        )
        try:
            result = asyncio.run(measurement)
        except LoadError as error:
            sys.exit(f"slotserve bench: {workload.name}: {error}")
        print(
            json.dumps(result) if flags.json else " ".join(f"{result[key] or '-':>12}" for key in _COLUMNS), flush=True
        )


def _workloads(flags: argparse.Namespace) -> list[Workload]:
    given = {name: value for name in _SHAPE if (value := getattr(flags, name)) is not None}
    if flags.prompts and (flags.prompt_tokens or flags.shared_tokens):
        raise argparse.ArgumentTypeError("--prompts cannot go with --prompt-tokens or --shared-tokens")
    if flags.workload or not given:
        return [replace(WORKLOADS[name], **given) for name in flags.workload or WORKLOADS]
    requests = given.setdefault("requests", len(flags.prompts or ()) or max(_CUSTOM.requests, 2 * (flags.clients or 1)))
    if flags.rate:
        given.setdefault("clients", requests)
    return [replace(_CUSTOM, **given)]


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MAX_COUNT}")
    return int(text)


def _rate(text: str) -> float:
    with suppress(ValueError):
        if (rate := float(text)) > 0:
            return rate
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
