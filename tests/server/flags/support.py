import shlex

import pytest

from slotserve.server import ServeSettings
from slotserve.server.flags import FlagError, read_settings


def read(line, **environment):
    """The settings that a command line gives, and its notes for the log."""
    notes = []
    return read_settings(ServeSettings, shlex.split(line), environment, notes.append), notes


def problems(line, **environment):
    with pytest.raises(FlagError) as raised:
        read(line, **environment)
    return str(raised.value).split("\n")
