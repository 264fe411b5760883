"""HTTPS."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ...backends import StartupError
from ..settings import HttpSettings


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    """What the --ssl flags describe, or None without them. Raises `StartupError`."""
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs or settings.ssl_ciphers:
            raise StartupError("the other --ssl flags need --ssl-certfile")
        return None
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    with _blaming("--ssl-certfile and --ssl-keyfile must hold a PEM certificate and its key"):
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, _no_password)
    if settings.ssl_ca_certs:
        with _blaming("--ssl-ca-certs must hold PEM certificates"):
            context.load_verify_locations(settings.ssl_ca_certs)
    if settings.ssl_ciphers:
        with _blaming("--ssl-ciphers must name a cipher that OpenSSL has"):
            context.set_ciphers(settings.ssl_ciphers)
    return context


def _no_password() -> NoReturn:
    """OpenSSL would ask the terminal for one, and wait."""
    raise StartupError("the key of --ssl-keyfile is encrypted; decrypt it with `openssl pkey`")


@contextmanager
def _blaming(rule: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{rule}: {error.strerror or error}") from None
