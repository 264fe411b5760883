"""From a request to the jobs that the engine runs, and the choices that read their outputs."""

import secrets
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...backends import Limits
from ...backends.machine.threads import check_interrupt
from ..engine import Job
from ..engine.job import Adapter
from ..text.grammars import GrammarSource, GrammarWriter
from ..text.model_text import ModelText
from .choice import Choice, Echo
from .preparation import Prepared
from .request import Request
from .resumption import ResumeError, resumed

if TYPE_CHECKING:
    from .image_prompts import PlacedImage

_BYTES_PER_TOOL_PARAMETER = 100  # besides its name


class Work(NamedTuple):
    """What running a request takes. It holds none of the request's text, but for an echo."""

    jobs: list[Job]  # `n` for each prompt
    choices: list[Choice]  # one for each job
    n: int
    length_penalty: float | None  # set for a beam search
    grammar: GrammarSource | None
    kept_bytes: int  # of an echo and of tools, which reading the reply needs
    images: list["PlacedImage"]  # of its one prompt, until they are encoded
    finished: list[int]  # the choices that ended on another worker


def plan_work(
    request: Request, prompts: list[Prepared], adapter: Adapter, text: ModelText, writer: GrammarWriter, limits: Limits
) -> Work:
    """Make a job and a choice for each of the request's choices, and write its grammar. Call it off the event loop."""
    tools = request.tool_use.signatures
    names = [name for tool in tools.values() for key, one in tool.parameters.items() for name in (key, *one.strings)]
    kept_bytes = sum(_BYTES_PER_TOOL_PARAMETER + len(name) for name in names)
    jobs = []
    choices: list[Choice] = []
    for prepared in prompts:
        echo = Echo.of(prepared.prompt, text) if request.echo else None
        kept_bytes += sys.getsizeof(echo.text) if echo else 0
        for choice in range(request.n):
            check_interrupt()
            jobs.append(
                Job(
                    prepared.prompt.tokens,
                    prepared.params,
                    choice=choice,
                    priority=request.priority,
                    caller=request.caller,
                    cache_salt=request.cache_salt,
                    token_rules=prepared.rules,
                    adapter=adapter,
                    shared_tokens=len(prepared.prompt.tokens) - 1 if request.n > 1 else 0,
                    second_start=prepared.prompt.second_start,
                    drawn_seed=secrets.randbits(64),
                )
            )
            without_images = replace(prepared, images=()) if prepared.images else prepared
            choices.append(Choice(request, without_images, text, tools, echo, len(choices)))
    for index, progress in request.progress.items():
        if index >= len(jobs) or request.is_beam_search:
            raise ResumeError("its journal is another request's")
        jobs[index] = resumed(jobs[index], progress, limits)
    finished = [index for index, progress in request.progress.items() if progress.is_finished]
    grammar = None
    if request.has_grammar:
        grammar = writer.write(request.output_format, request.tool_use, text.chat.reply_format, prompts[0].reasoning)
    return Work(
        jobs, choices, request.n, request.length_penalty, grammar, kept_bytes, list(prompts[0].images), finished
    )
