import ssl
import sys
from types import SimpleNamespace

import aiohttp
import pytest
import trustme

from slotserve.backends import StartupError
from slotserve.server import Server, ServeSettings
from tests.support.http import COMPLETIONS, Api
from tests.support.processes import ROOT, run_command, server_process
from tests.support.scripted import Scripted


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(authority=authority, **{name: folder / name for name in files})


def session(url, pki, certificate=None):
    context = ssl.create_default_context(cafile=pki.ca)
    if certificate:
        certificate.configure_cert(context)
    timeout = aiohttp.ClientTimeout(total=60)
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(ssl=context, limit=1), timeout=timeout)


async def use_one_connection(api):
    """A reply that stayed unfinished on the server would hold up the next, for far longer than the client waits."""
    for _ in range(2):
        await api.post(COMPLETIONS, prompt="a", max_tokens=2)
        assert len(await api.stream(COMPLETIONS, prompt="a", max_tokens=2, ignore_eos=True)) >= 1
        assert len((await api.post("/tokenize", prompt="a " * 100_000))["tokens"]) > 50_000
        await api.error(COMPLETIONS, prompt="")


async def test_the_command_serves_https_and_the_images_check_follows(plain_model, pki):
    flags = ["--ssl-certfile", pki.cert, "--ssl-keyfile", pki.key, "--client-timeout=600", "--backend=cpu"]
    with server_process(plain_model, *flags) as server:
        async with session(server.url, pki) as client:
            await use_one_connection(Api(client))
            with pytest.raises(aiohttp.ClientError):
                await client.get(server.url.replace("https:", "http:") + "/health")
        variables = {"SLOTSERVE_PORT": server.url.rpartition(":")[2], "SLOTSERVE_SSL_CERTFILE": pki.cert}
        check = run_command(ROOT / "deploy/image/healthcheck.py", command=[sys.executable], env=variables)
        assert check.returncode == 0, check.stderr
        assert "Traceback" not in server.log


async def test_a_server_can_require_a_clients_certificate(plain_model, pki):
    tls = {"ssl_certfile": pki.cert, "ssl_keyfile": pki.key, "ssl_ca_certs": pki.ca, "ssl_cert_reqs": 2}
    settings = ServeSettings(model=plain_model, port=0, client_timeout=600, **tls)
    async with Server(settings, backend=Scripted(plain_model, "a")) as server:
        async with session(server.url, pki, pki.authority.issue_cert("client.example")) as client:
            await use_one_connection(Api(client))
        for certificate in (None, trustme.CA().issue_cert("client.example")):
            async with session(server.url, pki, certificate) as client:
                with pytest.raises(aiohttp.ClientError):
                    await client.get("/health")


async def test_bad_files_and_half_a_set_up_stop_start_up(plain_model, pki):
    whole = {"ssl_certfile": pki.cert, "ssl_keyfile": pki.key}
    for tls, problem in [
        ({"ssl_keyfile": pki.key}, "need --ssl-certfile"),
        ({"ssl_certfile": pki.cert}, "must hold a PEM certificate and its key"),
        ({**whole, "ssl_certfile": pki.ca}, "must hold a PEM certificate and its key"),
        ({**whole, "ssl_keyfile": "./nothing"}, "No such file"),
        ({**whole, "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({**whole, "ssl_cert_reqs": 2, "ssl_ca_certs": pki.key}, "--ssl-ca-certs must hold"),
        ({**whole, "ssl_ciphers": "none-such"}, "--ssl-ciphers must name"),
    ]:
        with pytest.raises(StartupError, match=problem):
            await Server(
                ServeSettings(model=plain_model, port=0, **tls), backend=Scripted(plain_model, "a")
            ).__aenter__()
