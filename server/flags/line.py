"""The values that one command line sets."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from ..settings import LoadSettings
from ..values import closest, switch
from .vllm import RULES, Rule, Set, Takes
from .vllm_table import SPELLINGS
from .words import FlagError, Given, split, unlisted, with_member


class Line:
    """Raises `FlagError`, with every problem that it has."""

    def __init__(
        self, kind: type[LoadSettings], words: Sequence[str], *, last_wins: bool = True, needs_model: bool = True
    ) -> None:
        """Without `last_wins`, a second value for a flag that takes one is a problem."""
        self.model_follows = ""  # the flag from whose list MODEL was taken, which only `needs_model` allows
        self._last_wins = last_wins
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        self._settings = {setting.name: setting for setting in fields(kind)}
        self._rules = dict(_own_rules(kind)) | RULES
        self._switches = {flag for flag, rule in self._rules.items() if rule.takes is Takes.NOTHING}
        self._objects: dict[str, str] = {}  # the last value of each flag, to which a dotted flag adds
        self._dotted: dict[str, None] = {}
        self._seen: set[str] = set()
        self._problems: list[str] = []
        given = split(words)
        loose = self._part_loose_words(given, needs_model)
        for one in given:
            if one.flag:
                self._try(one.flag, self._take, one)
        for flag in self._dotted:
            self._try(flag, self._apply, flag, self._objects[flag])
        if len(loose) + ("model" in self.values) > 1:
            self._problems.append(f"there is one MODEL, and {loose[-1]} is another, or lacks its flag")
        elif loose:
            self.values["model"] = loose[0]
        if self._problems:
            raise FlagError("\n".join(dict.fromkeys(self._problems)))

    def _try(self, flag: str, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except ArgumentTypeError as error:
            self._problems.append(f"{flag}: {error}")

    def _part_loose_words(self, given: list[Given], needs_model: bool) -> list[str]:
        """Take away the words that belong to no flag. With none, MODEL may have come at the end of a list."""
        loose: list[str] = []
        lists = []
        for one in given:
            rule = self._rules.get(self._resolved(one)[0])
            if not one.flag or one.is_joined or (rule and rule.takes is not Takes.SEVERAL):
                count = int(one.is_joined or bool(rule and rule.takes is Takes.ONE))
                loose += one.words[count:]
                del one.words[count:]
            elif rule and len(one.words) > 1 and one.flag != "--lora-modules":
                lists.append(one)
        if needs_model and lists and not loose and all(one.flag != "--model" for one in given):
            self.model_follows = lists[-1].flag
            return [lists[-1].words.pop()]
        return loose

    def _resolved(self, given: Given) -> tuple[str, str, bool]:
        """A flag's usual spelling, the path of the member that it sets, and whether it is a switch's --no- form."""
        flag, _, path = SPELLINGS.get(given.flag, given.flag).partition(".")
        positive = flag.replace("--no-", "--", 1)
        is_negated = positive != flag and positive in self._switches
        return positive if is_negated else flag, path or given.path, is_negated

    def _take(self, given: Given) -> None:
        flag, path, is_negated = self._resolved(given)
        if flag not in self._rules:
            known = [*self._rules, *SPELLINGS, *(f"--no{name[1:]}" for name in self._switches)]
            raise FlagError(f"there is no such flag{closest(flag, known) or '; --help lists them'}")
        if not (self._last_wins or path) and flag in self._seen and self._rules[flag].takes is not Takes.SEVERAL:
            raise FlagError("takes one value")
        self._seen.add(flag)
        if flag in self._switches:
            self._apply(flag, str(switch(given.words[0] if given.words else "true") != is_negated).lower())
        elif not given.words:
            raise FlagError("needs a value")
        elif path:
            self._objects[flag] = with_member(self._objects.get(flag, "{}"), path, given.words[0])
            self._dotted[flag] = None
        elif flag in self._dotted:
            raise FlagError("must come before its dotted members")
        elif flag == "--served-model-name" and self._last_wins:  # the last flag's first name is the model's own
            self.values["served_model_name"] = (*given.words, *self.values.get("served_model_name", ()))
        else:
            for text in unlisted(given.words) if flag == "--allowed-origins" else given.words:
                self._objects[flag] = text
                self._apply(flag, text)

    def _apply(self, flag: str, text: str) -> None:
        for result in self._rules[flag].convert(text):
            if isinstance(result, str):
                self.notes.append(f"{flag} {result}")
            elif result.name == "config":
                self.values["config"] = result.text
            elif (setting := self._settings.get(result.name)) is None:
                raise FlagError("is only for `slotserve serve`")
            elif not (result.is_vague and result.name in self.values):
                value = setting.metadata["parse"](result.text)
                is_list = setting.metadata["is_list"]
                self.values[result.name] = (*self.values.get(result.name, ()), value) if is_list else value


def _own_rules(kind: type[LoadSettings]) -> Iterator[tuple[str, Rule]]:
    def sets(name: str) -> Callable[[str], Iterator[Set]]:
        return lambda text: iter([Set(name, text)])

    yield "--config", Rule(Takes.ONE, sets("config"))
    for setting in fields(kind):
        is_list = setting.metadata["is_list"]
        takes = Takes.NOTHING if setting.metadata["parse"] is switch else Takes.SEVERAL if is_list else Takes.ONE
        yield f"--{setting.name.replace('_', '-')}", Rule(takes, sets(setting.name))
