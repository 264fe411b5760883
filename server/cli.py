"""The `slotserve` command. Each subcommand imports what it needs only when it runs."""

import argparse
import asyncio
import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .bench import command as bench
from .logs import start_logging
from .settings import LoadSettings, ServeSettings, VerifySettings, add_flags, read_settings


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
        flags.parser.error(str(error))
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slotserve", description="An OpenAI-compatible LLM server.")
    parser.add_argument("--version", action="version", version=version("slotserve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object, description: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        command.set_defaults(run=run, parser=command)
        return command

    add_flags(add("serve", _serve, "serve a model"), ServeSettings)
    add("backends", _backends, "show each backend, and why it can or cannot run here")
    verify = add("verify", _verify, "run the backend contract on this machine")
    add_flags(verify, VerifySettings)
    bench.add_flags(add("bench", bench.run, "measure an OpenAI-compatible server"))
    return parser


def _serve(flags: argparse.Namespace) -> None:
    settings = read_settings(ServeSettings, flags, os.environ)
    _follow_under_torchrun(settings)

    gc.disable()  # imports make no garbage, and looking for some adds a tenth to their time
    import uvloop

    from ..backends.machine import host
    from .serve import Server, serve_until_signalled

    host.tune_allocator()
    gc.freeze()
    gc.enable()
    uvloop.run(serve_until_signalled(Server(settings)))


def _verify(flags: argparse.Namespace) -> None:
    settings = read_settings(VerifySettings, flags, os.environ)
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
