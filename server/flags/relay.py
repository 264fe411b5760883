"""The settings of `slotserve relay`, which has no model and so none of vLLM's flags."""

from collections.abc import Mapping, Sequence

from ..settings import RelaySettings
from .reading import variables_of
from .usage import parser_for
from .words import FlagError


def read_relay(words: Sequence[str], environment: Mapping[str, str], command: str) -> RelaySettings:
    flags = parser_for(RelaySettings, command).parse_args(words)
    given = {name: value for name, value in vars(flags).items() if value is not None}
    try:
        settings = RelaySettings(**dict(variables_of(RelaySettings, environment, skipped=given)), **given)
    except ValueError as error:
        raise FlagError(str(error)) from None
    if not settings.upstream:
        raise FlagError("give the URL of the router or Service, or set SLOTSERVE_UPSTREAM")
    return settings
