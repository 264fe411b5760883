"""The flags of `slotserve bench`, and its table."""

import argparse
import asyncio
import json
import os
import secrets
import sys
from typing import Any

from .workloads import WORKLOADS

_COLUMNS = ("workload", "output_tok_s", "prompt_tok_s", "ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--workload", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--model", help="default: the first model that the server lists")
    parser.add_argument("--api-key", default=os.environ.get("SLOTSERVE_API_KEY", "").partition(" ")[0] or None)
    parser.add_argument("--seed", type=int, help="fixes the prompts (default: new ones, which no prefix cache holds)")
    parser.add_argument("--extra-body", type=_json_object, help="JSON merged into each request; null removes a field")
    parser.add_argument("--timeout", type=float, default=600.0, help="seconds for each request")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each workload, not a table")


def run(flags: argparse.Namespace) -> None:
    from .load import LoadError, measure

    if not flags.url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"URL must start with http:// or https://, and is {flags.url!r}")
    seed = secrets.randbelow(10**6) if flags.seed is None else flags.seed
    if not flags.json:
        print(*(f"{column:>12}" for column in _COLUMNS))
    for name in flags.workload:
        measurement = measure(
            flags.url,
            WORKLOADS[name],
            model=flags.model,
            seed=seed,
            extra_body=flags.extra_body,
            api_key=flags.api_key,
            seconds_per_request=flags.timeout,
        )
        try:
            result = asyncio.run(measurement)
        except LoadError as error:
            sys.exit(f"slotserve bench: {name}: {error}")
        print(
            json.dumps(result) if flags.json else " ".join(f"{result[key] or '-':>12}" for key in _COLUMNS), flush=True
        )


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
