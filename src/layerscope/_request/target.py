"""Where and how long to run a model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from numbers import Integral
from typing import Any, TypedDict

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._request.data.options import Data

DEFAULT_TIMEOUT_S = 600.0
MAX_RUNS = 10_000_000
_MOST_DEFAULT_RUNS = 20_000
_SLOW_US = 2_000_000  # a model slower than this gets five runs at most


@dataclass(frozen=True)
class Target:
    """A runtime on a device. The fields are the flags of the same names."""

    runtime: str
    device: str = "cpu"
    threads: int | None = None
    runner: PathLike | None = None
    python: str | None = None
    cores: str | None = None
    chip: str | None = None
    int8: bool = False
    fp16: bool = False
    calibration: Data | None = None
    provider: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # it may be a torch.device
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?|adb(:\S.*)?|ssh:\S+", self.device):
            raise LayerscopeError(
                f"'{self.device}' is not a device. Use cpu, cuda[:N], adb[:SERIAL] or ssh:HOST."
            )
        if self.device.partition(":")[2].startswith("-"):
            raise LayerscopeError(
                f"The name in '{self.device}' starts with '-', so it would be read as an option. "
                "Give the host or serial alone."
            )
        _check_range("--threads", self.threads, 1, 4096)
        check_precision_flags(self.int8, self.fp16, self.calibration)
        _ = self.core_numbers, self.provider_options

    @property
    def is_remote(self) -> bool:
        return self.device.startswith(("adb", "ssh"))

    @property
    def provider_name(self) -> str:
        """The name in `provider`, in lower case and without ONNX Runtime's suffix."""
        name = (self.provider or "").partition(":")[0].strip().lower()
        return name.removesuffix("executionprovider")

    @property
    def provider_options(self) -> dict[str, str]:
        text = (self.provider or "").partition(":")[2]
        pairs = [part.partition("=") for part in text.split(",") if text]
        if not all(key.strip() and equals for key, equals, _ in pairs):
            raise LayerscopeError(
                f"Can't read --provider {self.provider}. Write it like qnn, or like "
                "qnn:backend_type=htp,htp_performance_mode=burst."
            )
        return {key.strip(): value.strip() for key, _, value in pairs}

    @property
    def core_numbers(self) -> list[int]:
        if self.cores is None:
            return []
        spans = [
            re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", s.strip()) for s in self.cores.split(",")
        ]
        ranges = [range(int(s[1]), int(s[2] or s[1]) + 1) if s else range(0) for s in spans]
        if not all(ranges):
            raise LayerscopeError(f"Can't read --cores {self.cores}. Write it like 0,2 or 4-7.")
        return sorted({core for cores in ranges for core in cores})


class TargetOptions(TypedDict, total=False):
    """The fields of a Target that hold for all the rows of a table."""

    runner: PathLike | None
    python: str | None
    cores: str | None
    chip: str | None
    int8: bool
    fp16: bool
    calibration: Data | None


@dataclass(frozen=True)
class Schedule:
    """`warmup` None warms until steady, and `runs` None fills about `seconds`, with `fewest` runs.

    `timeout` bounds all the time that one model may take.
    """

    warmup: int | None = None
    runs: int | None = None
    timeout: float | None = None
    seconds: float = 2.0
    fewest: int = 10

    def __post_init__(self) -> None:
        _check_range("--warmup", self.warmup, 0, MAX_RUNS)
        _check_range("--runs", self.runs, 1, MAX_RUNS)
        if self.timeout is not None and not 0 < self.timeout < 10**6:
            raise LayerscopeError(f"--timeout takes a number of seconds, not {self.timeout}.")

    def count_runs(self, typical_us: float) -> int:
        """Return how many runs to time, for a model that takes about `typical_us`."""
        fewest = self.fewest if typical_us < _SLOW_US else min(self.fewest, 5)
        filling = ceil(self.seconds * 1e6 / max(typical_us, 1))
        return self.runs or min(max(filling, fewest), _MOST_DEFAULT_RUNS)


def check_precision_flags(int8: bool, fp16: bool, calibration: Data | None) -> None:
    if int8 and fp16:
        raise LayerscopeError("--int8 and --fp16 exclude each other. Choose one.")
    if calibration is not None and not int8:
        raise LayerscopeError("--calibration is for --int8. Add that flag or leave this out.")


def _check_range(flag: str, value: Any, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, Integral) and low <= int(value) <= high):
        raise LayerscopeError(f"{flag} takes a whole number from {low} to {high:,}, not {value}.")


def parse_list(value: Any) -> list[str]:
    """One value, a list or a text with commas, as a list with no repeats."""
    if value is None:
        return []
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return list(dict.fromkeys(part.strip() for item in items for part in str(item).split(",")))


def parse_counts(flag: str, value: Any) -> list[int]:
    counts = [int(text) if text.isdecimal() else text for text in parse_list(value)]
    for count in counts:
        _check_range(flag, count, 1, 1_000_000)
    return list(map(int, counts))


def parse_providers(value: str | Iterable[str] | None) -> list[str]:
    """Split providers at commas, except where a comma starts another KEY=VALUE."""
    texts = [value] if isinstance(value, str) else value or ()
    parts = (part for text in texts for part in re.split(r",(?![^,:=]*=)", text))
    return list(dict.fromkeys(part.strip() for part in parts))
