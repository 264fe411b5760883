"""Readers of the fields that recurrent layers share."""

from ...checkpoint import Fields
from ..recurrence import MAX_TAPS, ScanShape


def read_taps(config: Fields, field: str) -> int:
    if not 2 <= (taps := config.count(field)) <= MAX_TAPS:
        raise config.error(field, f"is {taps}; supported: 2 to {MAX_TAPS}")
    return taps


def read_scan_shape(config: Fields, *fields: str) -> ScanShape:
    """`fields` are the config's names for those of `ScanShape`."""
    shape = ScanShape(*map(config.count, fields))
    if shape.heads % shape.key_heads:
        raise config.error(fields[0], f"is {shape.key_heads}, which does not divide {fields[1]}, {shape.heads}")
    return shape


def require_silu(config: Fields, *fields: str) -> None:
    for field in fields:
        if (name := config.get(field, str, "silu")) not in ("silu", "swish"):
            raise config.error(field, f"is {name!r}; a recurrent layer supports only silu")
