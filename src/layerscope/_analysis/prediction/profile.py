"""A profile: what each kind of kernel costs on one runtime and device. It is saved as plain JSON.

A field that is added with a default needs no new version, because older files open without it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from layerscope._analysis.prediction.work import COUNTS
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, read_text, write_text
from layerscope._base.units import plural
from layerscope._records import codec

FORMAT, VERSION = "layerscope-profile", 1
MAX_BYTES = 20_000_000

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Factor = Annotated[float, msgspec.Meta(ge=1, le=1e6)]


@dataclass(frozen=True)
class Errors:
    """How far predictions were off for `networks` whose families were left out of the fit.

    The measured time was within the factor `interval` of the prediction, up or down, for nine in
    ten of them. The general costs missed a kind of kernel by up to the factor `unfamiliar`.
    """

    networks: int
    median: _Time
    interval: _Factor
    unfamiliar: _Factor


@dataclass(frozen=True)
class Profile:
    """`costs` and `general_costs` are microseconds for each count that `work.py` makes.

    `longest_us` is the longest kernel of each kind that was measured. `fused` are the kinds that
    the runtime runs inside the kernel before them.
    """

    name: str
    source: str
    runtime: str
    precision: str
    errors: Errors
    channel_block: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    costs: Mapping[str, Mapping[str, _Time]]
    general_costs: Mapping[str, _Time]
    longest_us: Mapping[str, _Time]
    fused: tuple[str, ...] = ()
    threads: int | None = None
    provider: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def describe_runtime(self) -> str:
        """Such as "ncnn with 4 threads in float16"."""
        provider = f" ({self.provider})" if self.provider else ""
        threads = f" with {plural(self.threads, 'thread')}" if self.threads else ""
        return f"{self.runtime}{provider}{threads} in {self.precision}"


@dataclass(frozen=True)
class Measurement:
    """The raw times of a network, and the median of the reference that was timed in turn with it.

    A kernel is its time and its operators' places in the graph. One the runtime added has none.
    """

    network: str
    samples_us: tuple[float, ...]
    reference_us: float
    kernels: tuple[tuple[float, tuple[int, ...]], ...] = ()


class _Header(msgspec.Struct):
    format: object = None
    version: object = None
    schema: object = None


def read_profile(path: PathLike) -> Profile:
    text = read_text(path, "profile", max_bytes=MAX_BYTES)
    try:
        _check_header(msgspec.json.decode(text, type=_Header), path)
        profile = msgspec.json.decode(text, type=Profile)
        if not any(profile.general_costs.values()):
            raise ValueError("it has no general costs")
        if odd := {name for row in profile.costs.values() for name in row}.difference(COUNTS):
            raise ValueError(f"its costs name {min(odd)}, which is nothing that is counted")
    except (ValueError, RecursionError) as error:
        raise LayerscopeError(
            f"The profile {path} is damaged: {error}. Copy it again, or make a new one with "
            "layerscope characterize."
        ) from error
    return profile


def _check_header(header: _Header, path: PathLike) -> None:
    if header.format != FORMAT:
        what = "a saved report, and not" if header.schema else "not"
        raise LayerscopeError(
            f"{path} is {what} a profile. Give --chip a file that layerscope characterize wrote."
        )
    if type(header.version) is not int or header.version < 1:
        raise ValueError("it has no valid version")
    if header.version > VERSION:
        raise LayerscopeError(
            f"The profile {path} has version {header.version}, and this layerscope reads up to "
            f"version {VERSION}. Upgrade layerscope, or run layerscope characterize again."
        )


def write_profile(path: PathLike, profile: Profile, measurements: Sequence[Measurement]) -> None:
    """Write a line for each kind of kernel and for each measurement."""
    fields = {"format": FORMAT, "version": VERSION, **codec.encode(profile)}
    texts = {name: json.dumps(value) for name, value in fields.items()}
    costs = (f"{json.dumps(kind)}: {json.dumps(row)}" for kind, row in profile.costs.items())
    texts["costs"] = "{\n  " + ",\n  ".join(costs) + "\n }"
    rows = (json.dumps(codec.encode(row), separators=(",", ":")) for row in measurements)
    texts["measurements"] = "[\n  " + ",\n  ".join(rows) + "\n ]" if measurements else "[]"
    lines = (f' "{name}": {text}' for name, text in texts.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
