"""The `slotserve` command. Each subcommand imports what it needs only when it runs."""

import argparse
import asyncio
import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from .bench import command as bench
from .logs import set_up_log, start_logging
from .settings import BatchSettings, LoadSettings, RelaySettings, ServeSettings, Settings, VerifySettings

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    # Neither library's own thread pool helps here, and both would compete with the kernels.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    flags = _parser().parse_args(arguments)
    log = start_logging()

    from ..backends import BackendError, StartupError

    try:
        flags.run(flags)
    except argparse.ArgumentTypeError as error:
        flags.parser.exit(2, "".join(f"{flags.parser.prog}: error: {line}\n" for line in str(error).split("\n")))
    except (StartupError, BackendError) as error:
        log.put(f"slotserve: {error}")
        sys.exit(1)
    except MemoryError as error:
        log.put(
            f"slotserve: out of memory ({str(error) or 'an allocation failed'}); check the limits, such as `ulimit -v`"
        )
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        log.flush()


class _Command(argparse.ArgumentParser):
    """A subcommand. One that takes settings only gathers its `words`, which `read_settings` reads."""

    settings: type[Settings] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if self.settings is None:
            return super().parse_known_args(args, namespace)
        if any(word == "-h" or word.partition("=")[0] == "--help" for word in args):
            from .flags import describe

            print(describe(self.settings, self.prog, self.description), end="")
            self.exit()
        flags, _ = super().parse_known_args([], namespace)
        flags.words = args
        return flags, []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slotserve", description="An OpenAI-compatible LLM server.")
    parser.add_argument("--version", action="version", version=version("slotserve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def add(name: str, run: object, description: str) -> _Command:
        command = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        command.set_defaults(run=run, parser=command)
        return command

    add("serve", _serve, "serve a model").settings = ServeSettings
    add("relay", _relay, "stand before a fleet, and move any stream whose worker stops").settings = RelaySettings
    add("run-batch", _run_batch, "answer a file of requests in OpenAI's batch format").settings = BatchSettings
    add("backends", _backends, "show each backend, and why it can or cannot run here")
    add("verify", _verify, "run the backend contract on this machine").settings = VerifySettings
    bench.add_flags(add("bench", bench.run, "measure an OpenAI-compatible server"))
    return parser


def _serve(flags: argparse.Namespace) -> None:
    from .flags import read_models

    notes: list[str] = []
    settings, *more_models = read_models(ServeSettings, flags.words, os.environ, notes.append)
    set_up_log(settings.log_level, settings.log_format)
    for note in notes:
        logger.warning("%s", note)
    _follow_under_torchrun(settings)

    gc.disable()  # imports make no garbage, and looking for some adds a tenth to their time
    import uvloop

    from ..backends.machine import host
    from .serve import Server, serve_until_signalled

    host.tune_allocator()
    gc.freeze()
    gc.enable()
    uvloop.run(serve_until_signalled(Server(settings, more_models=more_models)))


def _relay(flags: argparse.Namespace) -> None:
    from .flags import read_relay

    settings = read_relay(flags.words, os.environ, flags.parser.prog)
    set_up_log(settings.log_level, settings.log_format)

    import uvloop

    from .relay.relay import Relay
    from .serve import serve_until_signalled

    uvloop.run(serve_until_signalled(Relay(settings)))


def _run_batch(flags: argparse.Namespace) -> None:
    from .flags import FlagError, read_models

    models = read_models(BatchSettings, flags.words, os.environ, logger.warning)
    if models[0].input_file is None or models[0].output_file is None:
        raise FlagError("give the requests' file with -i, and the replies' with -o")
    _follow_under_torchrun(models[0])

    from ..backends.machine import host
    from .batch.command import run
    from .serve import tune_process

    host.tune_allocator()
    tune_process()
    asyncio.run(run(models))


def _verify(flags: argparse.Namespace) -> None:
    from .flags import read_settings

    settings = read_settings(VerifySettings, flags.words, os.environ, logger.warning)
    _follow_under_torchrun(settings)

    from .contract.command import run

    if not asyncio.run(run(settings)):
        sys.exit(1)


def _follow_under_torchrun(settings: LoadSettings) -> None:
    """On torchrun's ranks other than 0, run the backend as a follower and never return. Elsewhere, do nothing."""
    from ..backends.machine.ranks import torchrun_rank

    rank_info = torchrun_rank()
    if rank_info is None or rank_info.rank == 0:
        return

    from .service.loading import create_backend, follower_config

    name, backend = create_backend(settings)
    backend.follow(follower_config(settings, name, backend), rank_info)


def _backends(flags: argparse.Namespace) -> None:
    from ..backends import registry

    plugins = registry.installed()
    width = max((len(plugin.name) for plugin in plugins), default=0)
    for plugin in plugins:
        print(f"{plugin.name:{width}}  {'usable' if plugin.probe.usable else 'unusable':8}  {plugin.probe.detail}")
