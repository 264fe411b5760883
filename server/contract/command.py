"""`slotserve verify`"""

import json
from dataclasses import asdict

from ...backends import StartupError
from ..service.loading import create_backend, locate_to_verify
from ..settings import VerifySettings
from .suite import CheckResult, verify_backend


async def run(settings: VerifySettings) -> bool:
    name, backend = create_backend(settings)
    config, reference = await locate_to_verify(settings, name, backend)
    report = await verify_backend(backend, config, reference_model=reference, on_result=_print_row)
    passed = not report.failures
    verdict = "passed" if passed else f"FAILED {len(report.failures)} of {len(report.checks)} checks"
    print(f"{name} {verdict}; the largest logprob error was {report.largest_logprob_error:.2g}")
    content = {"backend": name, "model": settings.model, "commit": config.commit, "passed": passed, **asdict(report)}
    try:
        settings.report.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise StartupError(f"cannot write the report to {settings.report}: {error.strerror}") from None
    return passed


def _print_row(result: CheckResult) -> None:
    outcome = result.outcome.upper() if result.outcome == "fail" else result.outcome
    print(f"{result.name:24}{outcome:6}{result.seconds:6.1f} s  {result.detail}".rstrip(), flush=True)
