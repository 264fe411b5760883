"""Exits with 0 if the server in this container is ready. It finds the server by the same variables."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

host = os.environ.get("SLOTSERVE_HOST") or "127.0.0.1"
port = os.environ.get("SLOTSERVE_PORT", "")
address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), int(port) if port.isdigit() else 8000
connection = HTTPConnection(*address)
if os.environ.get("SLOTSERVE_SSL_CERTFILE"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # the certificate is for a public name, and nothing secret is sent
    context.verify_mode = ssl.CERT_NONE
    connection = HTTPSConnection(*address, context=context)
try:
    connection.request("GET", "/health")
    response = connection.getresponse()
except OSError as error:
    sys.exit(f"the server does not answer: {error}")
sys.exit(0 if response.status == 200 else response.read().decode())
