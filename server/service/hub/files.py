"""Which of a repository's files are read, and which of them a copy lacks."""

import enum
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ....backends.checkpoint import Fields
from ....backends.checkpoint.formats import MODELOPT_CONFIG, MODELSLIM_CONFIG
from ....backends.checkpoint.gguf.paths import part_names
from ....backends.checkpoint.heads import SETFIT_CONFIG
from ....backends.checkpoint.sentence import SENTENCE_CONFIG, read_modules
from ....backends.checkpoint.tiktoken import TIKTOKEN_FILE
from ....backends.checkpoint.weights import SINGLE_FILE, main_file, shard_names, stays_inside
from .variants import matching


class Part(enum.Flag):
    """What a repository is wanted for."""

    TEXT = enum.auto()  # the tokenizer, the template and the defaults
    MODEL = enum.auto()
    POOLING = enum.auto()  # sentence-transformers' modules
    ADAPTER = enum.auto()
    MEDUSA = enum.auto()


_REQUIRED_SETTINGS = {
    Part.MODEL: "config.json",
    Part.TEXT: "tokenizer.json",
    Part.ADAPTER: "adapter_config.json",
    Part.MEDUSA: "config.json",
}
# A loader takes the absence of one of these as a fact about the model, so a copy that lacks one gives wrong answers.
_OPTIONAL_SETTINGS = {
    Part.TEXT: (
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/*.jinja",
        "config.json",
        "generation_config.json",
        "sentence_bert_config.json",
        SENTENCE_CONFIG,
    ),
    Part.MODEL: (MODELOPT_CONFIG, MODELSLIM_CONFIG, "preprocessor_config.json", "processor_config.json"),
    Part.POOLING: (
        "modules.json",
        "sentence_bert_config.json",
        "tokenizer_config.json",
        SENTENCE_CONFIG,
        SETFIT_CONFIG,
    ),
}
_OWN_WEIGHTS = {Part.ADAPTER: "adapter_model.safetensors", Part.MEDUSA: "medusa_lm_head.safetensors"}
_OTHER_FORMATS = ("onnx/", "openvino/", "original/", "runs/")


@dataclass(frozen=True)
class Copy:
    """A folder that holds some of a repository's files. Those that it holds may name more that are needed."""

    folder: Path
    parts: Part
    listing: frozenset[str] | None = None  # every file of the repository, where that is known

    @property
    def path(self) -> Path:
        """What a loader is given."""
        return self.folder

    def settings(self) -> list[str]:
        """The small files that are read."""
        names = [name for part, name in _REQUIRED_SETTINGS.items() if part in self.parts]
        if Part.TEXT in self.parts and self._offers(TIKTOKEN_FILE) and not self._offers("tokenizer.json"):
            names[names.index("tokenizer.json")] = TIKTOKEN_FILE
        patterns = [pattern for part, group in _OPTIONAL_SETTINGS.items() if part in self.parts for pattern in group]
        names += [name for name in self._listed() if any(fnmatchcase(name, pattern) for pattern in patterns)]
        if Part.TEXT in self.parts and self._offers("chat_template.json") and not self._has_usual_template():
            names.append("chat_template.json")
        if Part.MODEL in self.parts and self._is_sharded():
            names.append(self._main_file())
        return [*names, *self._module_files("config.json", "Pooling", "Dense", "LogitScore")]

    def weights(self) -> list[str]:
        names = [name for part, name in _OWN_WEIGHTS.items() if part in self.parts]
        if Part.MODEL in self.parts and not self._is_sharded():
            names.append(self._main_file())
        elif Part.MODEL in self.parts and self.holds(self._main_file()):
            names += shard_names(self.folder / self._main_file())
        return [*names, *self._module_files(SINGLE_FILE, "Dense")]

    def extras(self) -> list[str]:
        """Small files that a plugin or a vendor's runtime may read. A copy is whole without them."""
        if Part.MODEL not in self.parts:
            return []
        return [
            name
            for name in self._listed()
            if name.endswith((".json", ".jinja")) and not name.startswith(_OTHER_FORMATS)
        ]

    def missing(self) -> list[str]:
        """The needed files that are not here."""
        return [name for name in dict.fromkeys([*self.settings(), *self.weights()]) if not self.holds(name)]

    def is_partial(self) -> bool:
        """Whether it is known to lack a needed file, other than one that the repository lacks too."""
        return bool(self.missing() if self.listing is None else self.obtainable(self.missing()))

    def obtainable(self, names: list[str]) -> list[str]:
        """Those of `names` that are not here, and that the repository is known to have."""
        return [name for name in dict.fromkeys(names) if self._offers(name) and not self.holds(name)]

    def holds(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _offers(self, name: str) -> bool:
        return self.holds(name) or name in (self.listing or ())

    def _listed(self) -> list[str]:
        return sorted(filter(stays_inside, self.listing or ()))

    def _is_sharded(self) -> bool:
        return self._main_file().endswith(".json")

    def _main_file(self) -> str:
        return main_file(self._offers)

    def _has_usual_template(self) -> bool:
        """Whether the tokenizer has a template. If so, the processor's is not read, nor fetched by transformers."""
        config = Fields.read(self.folder / "tokenizer_config.json", optional=True)
        return self._offers("chat_template.jinja") or bool(config.values.get("chat_template"))

    def _module_files(self, file: str, *kinds: str) -> list[str]:
        if Part.POOLING not in self.parts:
            return []
        modules = read_modules(self.folder) or read_modules(self.folder, "CrossEncoder")
        return [Path(module.path, file).as_posix() for module in modules or () if module.kind in kinds]


@dataclass(frozen=True, kw_only=True)
class GgufCopy(Copy):
    """A folder from which one GGUF model is wanted. Its settings are inside its weights."""

    variant: str  # such as Q4_K_M, or a file's name

    @property
    def path(self) -> Path:
        return self.folder / self.weights()[0]

    def settings(self) -> list[str]:
        return []

    def weights(self) -> list[str]:
        """Unless just one model fits, this is a pattern, which no copy holds."""
        models = self.models()
        return part_names(models[0]) if len(models) == 1 else [f"*{self.variant}.gguf"]

    def extras(self) -> list[str]:
        return []

    def is_partial(self) -> bool:
        return bool(self.missing())

    def models(self) -> list[str]:
        """The first file of each model that fits the variant."""
        if self.listing is not None:
            return matching(self._listed(), self.variant)
        return matching((file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")), self.variant)
