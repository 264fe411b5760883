"""Typed access to a model's JSON files, with errors that name the file and the field."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import CheckpointError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Fields:
    """A JSON object from a file. In reading a field, a null counts as absent."""

    file: Path
    values: Mapping[str, Any]
    prefix: str = ""

    @classmethod
    def read(cls, file: Path, *, optional: bool = False) -> "Fields":
        if optional and not file.exists():
            return cls(file, {})
        try:
            values = json.loads(file.read_bytes())
        except OSError as error:
            raise CheckpointError(f"{file}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file}: not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{file}: expected a JSON object")
        return cls(file, values)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if name not in self:
            if default is _REQUIRED:
                raise self.error(name, "is missing")
            return default
        try:
            return msgspec.convert(self.values[name], kind)
        except msgspec.ValidationError as error:
            raise self.error(name, f"is not valid: {error}") from None

    def count(self, name: str, default: int = _REQUIRED) -> int:
        return int(self._positive(name, self.get(name, int, default)))

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return self._positive(name, self.get(name, float, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, bool, default))

    def section(self, name: str) -> "Fields":
        return Fields(self.file, self.get(name, dict[str, Any], {}), f"{self.prefix}{name}.")

    def with_defaults(self, **defaults: Any) -> "Fields":
        """Defaults stand in for absent fields only: an explicit null stays null."""
        return Fields(self.file, {**defaults, **self.values}, self.prefix)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.prefix}{name} {problem}")

    def _positive(self, name: str, value: float) -> float:
        if not 0 < value < math.inf:
            raise self.error(name, f"must be positive, and is {value}")
        return value
