"""Exits with 0 if the server in this container is ready. It finds the server by the same variables."""

import os
import sys
from http.client import HTTPConnection

host = os.environ.get("SLOTSERVE_HOST") or "127.0.0.1"
port = os.environ.get("SLOTSERVE_PORT", "")
connection = HTTPConnection(
    {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), int(port) if port.isdigit() else 8000
)
try:
    connection.request("GET", "/health")
    response = connection.getresponse()
except OSError as error:
    sys.exit(f"the server does not answer: {error}")
sys.exit(0 if response.status == 200 else response.read().decode())
