"""The prefill and decode split: moves a prompt's KV from the worker that computed it to the one that goes on.

The prefill worker's reply carries a signed ticket. A router copies it into the decode worker's request, and that worker
fetches what its cache lacks, before it submits the request as any other.
"""

from .legs import Leg
from .worker import Transfer

__all__ = ["Leg", "Transfer"]
