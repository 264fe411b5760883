"""Gathers settings. A flag wins over its variable, and that over the file of --config."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar

from ...backends import registry
from ..settings import (
    BatchSettings,
    LoadSettings,
    ModelSettings,
    RelaySettings,
    ServeSettings,
    Settings,
    VerifySettings,
)
from ..values import closest
from .line import Line
from .words import FlagError, unlisted

S = TypeVar("S", bound=LoadSettings)

_PREFIX = "SLOTSERVE_"
_KINDS = (ServeSettings, RelaySettings, BatchSettings, VerifySettings)
_NEVER_SHARED = ("model", "revision", "served_model_name", "served_model_alias", "lora_modules")


def read_settings(
    kind: type[S], words: Sequence[str], environment: Mapping[str, str], warn: Callable[[str], object] = lambda _: None
) -> S:
    """`read_models`, for a command that takes one model."""
    settings, *more = read_models(kind, words, environment, warn)
    if more:
        raise FlagError("this command takes one model, and the file of --config lists several")
    return settings


def read_models(
    kind: type[S], words: Sequence[str], environment: Mapping[str, str], warn: Callable[[str], object] = lambda _: None
) -> list[S]:
    """Build each model's settings from a command line and non-empty variables. `warn` hears of all that is passed over.

    An entry of the file's `models` wins over whatever is set for all.
    """
    line = Line(kind, words)
    path = line.values.get("config") or environment.get(f"{_PREFIX}CONFIG", "").strip()
    file, *entries = _file(kind, path) if path else [Line(kind, [])]
    if "model" in file.values:  # so the last of a list, which may be a key, is not MODEL
        line = Line(kind, words, needs_model=False)
    elif line.model_follows and environment.get(f"{_PREFIX}MODEL", "").strip():
        flag = line.model_follows
        warn(f"the last word after {flag} is taken as MODEL, over {_PREFIX}MODEL; if it is not, repeat {flag} for each")
    line.values.pop("config", None)
    variables = dict(variables_of(kind, environment, skipped=line.values))
    overruled = [name for name, value in variables.items() if file.values.get(name, value) != value]
    for note in (
        *dict.fromkeys(line.notes),
        *(f"{path}: {note}" for note in dict.fromkeys(note for one in (file, *entries) for note in one.notes)),
        *(f"{_PREFIX}{name.upper()} overrules {path}" for name in overruled),
        *_stray_variables(environment),
    ):
        warn(note)
    shared = {**file.values, **variables, **line.values}
    if not entries:
        return [_built(kind, shared, f"give a MODEL, or set {_PREFIX}MODEL")]
    for name in _NEVER_SHARED:
        if name in shared:
            what = _PREFIX + name.upper() if name in variables else name.replace("_", "-")
            raise FlagError(f"{path} lists models, so {what} cannot be set for all; set it in an entry")
    models = []
    for number, entry in enumerate(entries, 1):
        with _located(f"{path}: entry {number} of models"):
            models.append(_built(kind, shared | entry.values, "needs `model: NAME`"))
    return models


def _built(kind: type[S], values: Mapping[str, Any], without_model: str) -> S:
    try:
        settings = kind(**values)
    except ValueError as error:
        raise FlagError(str(error)) from None
    if not settings.model:
        raise FlagError(without_model)
    return settings


def _file(kind: type[LoadSettings], path: str) -> list[Line]:
    """What the file sets for all, and then each entry of its `models`."""
    from .config_file import read_words

    per_model = {setting.name for setting in fields(ModelSettings)}
    with _located(path):
        words = read_words(path)
        lines = [Line(kind, words.shared, last_wins=False)]
        if "config" in lines[0].values:
            raise FlagError("cannot name another file")
        for number, entry in enumerate(words.models, 1):
            with _located(f"entry {number} of models"):
                lines.append(Line(kind, entry, last_wins=False))
                for name in lines[-1].values:
                    if name not in per_model:
                        raise FlagError(f"{name.replace('_', '-')} is not a model's setting; set it outside models")
    return lines


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except FlagError as error:
        raise FlagError("\n".join(f"{place}: {problem}" for problem in str(error).split("\n"))) from None


def variables_of(
    kind: type[Settings], environment: Mapping[str, str], skipped: Iterable[str]
) -> Iterator[tuple[str, Any]]:
    for setting in fields(kind):
        variable = _PREFIX + setting.name.upper()
        text = environment.get(variable, "").strip()
        if not text or setting.name in skipped or registry.is_service_link(variable, text):
            continue
        parse = setting.metadata["parse"]
        try:
            if setting.name == "allowed_origins" and text.startswith("["):
                yield setting.name, tuple(map(parse, unlisted([text])))
            else:
                yield setting.name, tuple(map(parse, text.split())) if setting.default == () else parse(text)
        except ArgumentTypeError as error:
            raise FlagError(f"{variable}: {error}") from None


def _stray_variables(environment: Mapping[str, str]) -> Iterator[str]:
    """A line for each variable that looks like a setting and is none. It may be another program's, so no error."""
    names = {"config", *(setting.name for kind in _KINDS for setting in fields(kind))}
    known = [_PREFIX + name.upper() for name in names]
    for variable, text in environment.items():
        if variable == "VLLM_API_KEY" and text:
            yield f"VLLM_API_KEY is not read; set {_PREFIX}API_KEY to require a key"
        elif variable.startswith(_PREFIX) and variable not in known and text.strip():
            options = tuple(map(registry.variable_prefix, registry.names()))
            if not variable.startswith(options) and not registry.is_service_link(variable, text):
                meant = closest(variable, known, prefix=_PREFIX)
                yield f"{variable} is not a setting, and has no effect{meant}"
