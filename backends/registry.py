"""Finding backends through their entry points, and choosing one."""

import logging
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

from .errors import StartupError
from .interface import Backend, Probe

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


def _named(name: str) -> Plugin:
    entries = _entries()
    if name not in entries:
        raise StartupError(f"no backend is called {name!r}; installed: {', '.join(sorted(entries))}")
    return _examine(entries[name])


def _best() -> Plugin:
    plugins = installed()
    # One whose device is idle may still run when asked for, but not on the device that earned it its rank.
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
