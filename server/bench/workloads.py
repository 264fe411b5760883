"""The workloads, and their prompts, which depend only on a seed and the workload's name."""

import random
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import NamedTuple

Messages = list[dict[str, str]]


class Prompt(NamedTuple):
    messages: Messages
    output_tokens: int | None = None  # in place of the workload's


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    prompt_tokens: int  # approximate; excludes shared_tokens
    output_tokens: int
    shared_tokens: int = 0  # approximate length of a system prompt common to all
    rate: float | None = None  # requests a second; without it, each is due as soon as a client is free
    prompts: tuple[Prompt, ...] = ()  # sent in turn, in place of made-up ones


WORKLOADS = {
    w.name: w
    for w in (
        Workload("single", clients=1, requests=3, prompt_tokens=64, output_tokens=128),
        Workload("batch", clients=16, requests=32, prompt_tokens=128, output_tokens=128),
        Workload("prefill", clients=1, requests=4, prompt_tokens=1024, output_tokens=1),
        Workload("shared", clients=8, requests=16, prompt_tokens=32, output_tokens=32, shared_tokens=768),
    )
}

# Common words, so that each is one token in most vocabularies.
_ADJECTIVES = """old young small large quiet bright dark heavy gentle strange careful busy
    distant famous narrow simple modern ancient friendly patient green golden cold warm
    empty hidden honest local proud rare rough wild""".split()
_NOUNS = """farmer teacher river city garden doctor village market window engine letter
    mountain student kitchen bridge forest painter island library captain machine winter
    station neighbor story road castle harbor child horse school valley writer boat tower
    family soldier museum desert judge storm table driver planet song camera field king
    nurse factory lake door artist train map bird church worker coast clock pilot book
    crowd shop""".split()
_VERBS = """found watched followed painted visited described carried remembered built
    crossed opened studied helped moved reached noticed changed covered joined passed
    protected measured answered left praised pulled raised saved showed touched
    welcomed warned""".split()
_LINKS = "near behind beside under beyond before after without inside around above with".split()
_TEMPLATE_TOKENS = 13  # what a chat template adds around a system and a user message


def _text(rng: random.Random, tokens: int) -> str:
    """English-like sentences of about `tokens` tokens."""
    words: list[str] = []
    while len(words) < tokens:
        for lead in ("The", f"{rng.choice(_VERBS)} the", f"{rng.choice(_LINKS)} the"):
            words += [*lead.split(), rng.choice(_ADJECTIVES), rng.choice(_NOUNS)]
        words.append(".")
    return " ".join(words[:tokens]).replace(" .", ".")


def make_prompts(workload: Workload, seed: int) -> list[Messages]:
    """One conversation per request; unshared text differs from its first word.

    There is always a system message, because without one many chat templates
    insert a default that every request would share.
    """
    rng = random.Random(f"{seed}/{workload.name}")
    shared = _text(rng, workload.shared_tokens)
    openers = rng.sample(_NOUNS + _ADJECTIVES + _VERBS, len(_NOUNS + _ADJECTIVES + _VERBS))
    prompts = []
    for i in range(workload.requests):
        lap, index = divmod(i, len(openers))
        opener = f"{openers[index]}{lap or ''}:"
        if shared:
            system = shared
            user = f"{opener} {_text(rng, workload.prompt_tokens - 2)}"
        else:
            system = f"{opener} {_text(rng, 12)}"
            user = _text(rng, max(1, workload.prompt_tokens - _TEMPLATE_TOKENS - 15))
        prompts.append([{"role": "system", "content": system}, {"role": "user", "content": user}])
    return prompts


def prompts_of(workload: Workload, seed: int) -> list[Prompt]:
    if workload.prompts:
        return list(islice(cycle(workload.prompts), workload.requests))
    return [Prompt(messages) for messages in make_prompts(workload, seed)]


def arrival_times(workload: Workload, seed: int) -> list[float | None]:
    """When each request is due, in seconds from the first: a Poisson process, if the workload has a rate."""
    if workload.rate is None:
        return [None] * workload.requests
    rng = random.Random(f"{seed}/{workload.name}/arrivals")
    return [*accumulate((rng.expovariate(workload.rate) for _ in range(workload.requests - 1)), initial=0.0)]
