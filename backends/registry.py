"""Finding backends through their entry points, choosing one, and reading its options."""

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import msgspec

from .errors import StartupError
from .interface import Backend, BackendOptions, Probe

GROUP = "slotserve.backends"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plugin:
    name: str
    probe: Probe
    backend: type[Backend] | None  # None where the plugin is broken


def installed() -> list[Plugin]:
    return [_examine(entry) for _, entry in sorted(_entries().items())]


def choose(name: str) -> tuple[str, type[Backend]]:
    """The backend called `name`, or for `auto` the best that can run here."""
    plugin = _best() if name == "auto" else _named(name)
    if plugin.backend is None or not plugin.probe.usable:
        raise StartupError(f"backend {plugin.name!r} cannot run here: {plugin.probe.detail}")
    reason = "the best that can run here" if name == "auto" else "as asked"
    logger.info("backend %s, %s: %s", plugin.name, reason, plugin.probe.detail)
    return plugin.name, plugin.backend


def names() -> list[str]:
    return sorted(_entries())


def is_service_link(variable: str, text: str) -> bool:
    """Whether Kubernetes set a variable, as it does in every pod for a Service called slotserve or slotserve-cpu."""
    if variable.endswith("_PORT") and re.match(r"(tcp|udp|sctp)://", text):
        return True
    return (
        re.search(r"_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)$", variable) is not None
    )


def variable_prefix(backend: str) -> str:
    return f"SLOTSERVE_{backend.upper().replace('-', '_')}_"


def parse_options(
    backend: str, declared: type[BackendOptions], flags: Sequence[str], environment: Mapping[str, str]
) -> BackendOptions:
    """Read a backend's options from `NAME=VALUE` flags, which win, and from variables. Unknown ones are errors."""
    prefix = variable_prefix(backend)
    texts = {
        name.removeprefix(prefix).lower(): text
        for name, text in environment.items()
        if name.startswith(prefix) and not is_service_link(name, text)
    }
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not equals:
            raise StartupError(f"--backend-option takes NAME=VALUE, got {flag!r}")
        texts[name.replace("-", "_")] = text

    types = {field.name: field.type for field in msgspec.structs.fields(declared)}
    values = {}
    for name, text in texts.items():
        where = f"option {name!r} ({prefix}{name.upper()})"
        if name not in types:
            raise StartupError(f"backend {backend!r} has no {where}; it has: {', '.join(types) or 'none'}")
        try:
            values[name] = _convert(text, types[name])
        except msgspec.ValidationError as error:
            raise StartupError(f"backend {backend!r}, {where}: {text!r} is not valid: {error}") from None
    return declared(**values)


def _convert(text: str, kind: Any) -> Any:
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=kind)
    return msgspec.convert(text, kind, strict=False)


def _named(name: str) -> Plugin:
    entries = _entries()
    if name not in entries:
        raise StartupError(f"no backend is called {name!r}; installed: {', '.join(names())}")
    return _examine(entries[name])


def _best() -> Plugin:
    plugins = installed()
    # A backend that cannot reach its accelerator may be usable on the CPU, where its high rank does not apply.
    usable = [each for each in plugins if each.probe.usable and each.probe.rank > 0 and not each.probe.idle_device]
    if not usable:
        raise StartupError("no backend can run here; `slotserve backends` says why")
    best = max(usable, key=lambda plugin: plugin.probe.rank)
    for plugin in plugins:
        if plugin.probe.idle_device and plugin.probe.rank > best.probe.rank:
            logger.warning("backend %s has a device here but cannot use it: %s", plugin.name, plugin.probe.detail)
    return best


def _entries() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def _examine(entry: EntryPoint) -> Plugin:
    try:
        backend = entry.load()
        if not (isinstance(backend, type) and issubclass(backend, Backend)):
            raise TypeError(f"{entry.value} is not a Backend subclass")
        probe = backend.probe()
        if not isinstance(probe, Probe):
            raise TypeError("probe() did not return a Probe")
    except (Exception, SystemExit) as error:  # someone else's code: it must not take the other plugins down
        return Plugin(entry.name, Probe(False, f"the plugin is broken: {type(error).__name__}: {error}"), None)
    return Plugin(entry.name, probe, backend)
