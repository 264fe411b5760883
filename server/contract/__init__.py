"""The backend contract. It drives a backend through the real engine, and holds it to the NumPy reference."""

from .suite import CheckResult, Report, verify_backend

__all__ = ["CheckResult", "Report", "verify_backend"]
