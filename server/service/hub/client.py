"""What is asked of the hub. Importing the library's client is slow, so only a call does it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from ....backends.machine.threads import check_interrupt
from .cache import COMMIT

_FILES_AT_ONCE = 8
_POLL_SECONDS = 0.1


class HubError(Exception):
    """The hub could not be reached or has refused, or the cache could not be written. The message is one line."""


def look_up(name: str, revision: str, seconds: float) -> tuple[str, frozenset[str]]:
    """The commit that `revision` stands for, and every file of it."""
    from huggingface_hub import HfApi

    with _explained():
        api = HfApi()
        info = api.model_info(name, revision=revision, timeout=seconds)
        if not COMMIT.fullmatch(commit := info.sha or ""):
            raise HubError(f"{api.endpoint} named no commit for {revision}")
        files = [file.rfilename for file in info.siblings or ()] or api.list_repo_files(name, revision=commit)
    return commit, frozenset(files)


def download(name: str, commit: str, files: Sequence[str]) -> None:
    """Fetch files into the cache. On a `Worker`, cancelling the call drops those that have not been started."""
    from multiprocessing.pool import ThreadPool

    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> None:
        with _explained(f"{file}: "):
            hf_hub_download(name, file, revision=commit)

    # This pool's threads are daemons. Those of `snapshot_download` are joined at exit, so no signal could stop it.
    with ThreadPool(min(_FILES_AT_ONCE, len(files))) as pool:
        pending = [pool.apply_async(fetch, (file,)) for file in files]
        while pending:
            check_interrupt()
            pending[0].wait(_POLL_SECONDS)
            for finished in [result for result in pending if result.ready()]:
                finished.get()
                pending.remove(finished)


@contextmanager
def open_file(name: str, commit: str, file: str) -> Iterator[tuple[BinaryIO, int]]:
    """A file's bytes as they arrive, and its size. The library has no way to read only the start of one."""
    from urllib.request import Request, urlopen

    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # public, and not in __all__

    with _explained(f"{file}: "):
        request = Request(hf_hub_url(name, file, revision=commit))
        for header, value in build_hf_headers().items():
            request.add_unredirected_header(header, value)  # the token must not follow a redirect to another host
        with urlopen(request, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            yield reply, int(reply.headers["Content-Length"])


@contextmanager
def _explained(prefix: str = "") -> Iterator[None]:
    """Turn whatever the library raises into a `HubError` of one line."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except Exception as error:  # which types the library raises depends on its version and its HTTP client
        # This error's own message blames the connection whatever the hub answered, so report its cause.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
        raise HubError(prefix + (" ".join(str(cause).split()) or type(cause).__name__)) from error
