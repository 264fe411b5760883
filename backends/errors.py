class StartupError(Exception):
    """The server cannot start. The message is one line for the operator, and names the cause."""


class CheckpointError(StartupError):
    """A model's files are missing, damaged or of an unsupported kind."""


class BackendError(Exception):
    """The backend can serve nothing more. A failure of one sequence goes in `SlotResult.error` instead."""


def one_line(error: BaseException | str) -> str:
    """The error's message on one line and cut short, since a framework's can run to pages."""
    return " ".join(str(error).split())[:400] or type(error).__name__
