"""Converts records to JSON values and back.

A field that is added with a default needs no new schema, because older reports open without it.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from layerscope._records.report import SCHEMA, ReportData

T = TypeVar("T")


def encode_report(report: ReportData) -> dict[str, Any]:
    return {"schema": SCHEMA, **encode(report)}


def encode(value: Any) -> Any:
    """Convert a record to plain lists and dicts. NaN and infinity become None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    return {name: encode(getattr(value, name)) for name in value.__dataclass_fields__}


def decode(record: type[T], value: object) -> T:
    """Build a record from JSON values. Raise a ValueError that names the key if they don't fit."""
    import msgspec  # only the commands that read a report pay for this import

    return msgspec.convert(value, record)
