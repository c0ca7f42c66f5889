"""Reads a device's identity and temperature."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from layerscope._devices.device import Device

HOT_CELSIUS = 80.0  # where a Raspberry Pi and many phones start to lower their clocks

_PROPERTIES = {
    "product": "ro.product.model",
    "soc": "ro.soc.model",
    "platform": "ro.board.platform",
    "abis": "ro.product.cpu.abilist",
    "abi": "ro.product.cpu.abi",
    "android": "ro.build.version.release",
}
_FILES = {
    "board": "/proc/device-tree/model",
    "online": "/sys/devices/system/cpu/online",
}
_IDENTIFY = "; ".join(
    [
        *(f'echo "{key}: $(getprop {name})"' for key, name in _PROPERTIES.items()),
        *(f'echo "{key}: $(cat {path})"' for key, path in _FILES.items()),
        'echo "machine: $(uname -m)"',
        'echo "count: $(nproc)"',
        "grep -H . /sys/devices/system/cpu/cpu*/cpufreq/cpuinfo_max_freq "
        "/sys/devices/system/cpu/cpu*/topology/thread_siblings_list",
        "grep -E '^(model name|Hardware|Features)' /proc/cpuinfo",
    ]
)
_READ_HEAT = "; ".join(
    [
        "grep -H . /sys/class/thermal/*/type /sys/class/thermal/*/temp "
        "/sys/class/thermal/*/cur_state /sys/devices/system/cpu/cpufreq/*/scaling_max_freq "
        "/sys/devices/platform/soc/*/get_throttled",
        "dumpsys thermalservice | grep 'Thermal Status'",
        "dumpsys battery | grep ' temperature'",
    ]
)


@dataclass(frozen=True)
class Identity:
    """`abis` are in order of preference. `cores` are those online, where that can be read."""

    model: str | None
    soc: str | None
    abis: tuple[str, ...]
    android: str | None
    cores: frozenset[int]
    usable_cores: int
    fast_cores: int
    has_float16: bool

    def environment(self) -> dict[str, str]:
        abi = next(iter(self.abis), None)
        facts = {"model": self.model, "soc": self.soc, "abi": abi, "android": self.android}
        return {key: value for key, value in facts.items() if value}


@dataclass(frozen=True)
class Heat:
    """`signs` say that the device holds its clocks down; `limits` are each cluster's, in kHz."""

    celsius: float | None
    sensor: str
    signs: tuple[str, ...]
    limits: dict[str, int]


def identify(device: Device) -> Identity:
    found = _read_fields(device, _IDENTIFY)
    abis = found.get("abis") or found.get("abi") or found.get("machine", "")
    spans = re.findall(r"(\d+)(?:-(\d+))?", found.get("online", ""))
    cores = frozenset(n for low, high in spans for n in range(int(low), int(high or low) + 1))
    count = found.get("count", "")
    usable = int(count) if count.isdecimal() else len(cores) or 1
    return Identity(
        model=found.get("product") or found.get("board"),
        soc=next(filter(None, map(found.get, ("soc", "platform", "Hardware", "model name"))), None),
        abis=tuple(filter(None, abis.split(","))),
        android=found.get("android"),
        cores=cores,
        usable_cores=usable,
        fast_cores=min(count_fast_cores(found) or usable, usable),
        has_float16="asimdhp" in found.get("Features", "").split(),
    )


def count_fast_cores(found: dict[str, str]) -> int:
    """Count the physical cores whose top clock is in the upper half of the range, as ncnn does."""
    siblings = {
        key.partition("/topology")[0]: value for key, value in found.items() if "/topology/" in key
    }
    texts = {cpu: found.get(f"{cpu}/cpufreq/cpuinfo_max_freq", "") for cpu in siblings}
    clocks = {cpu: int(text) if text.isdecimal() else 0 for cpu, text in texts.items()}
    low, high = min(clocks.values(), default=0), max(clocks.values(), default=0)
    # A processor may let a few equal cores run a little faster. That makes no slow cluster.
    least = (low + high) / 2 if low < 0.9 * high else 0
    return len({siblings[cpu] for cpu, clock in clocks.items() if clock >= least})


def read_heat(device: Device) -> Heat:
    return parse_heat(_read_fields(device, _READ_HEAT))


def _read_fields(device: Device, script: str) -> dict[str, str]:
    """Read lines of `KEY: VALUE`. Whatever a device lacks, or won't show, is left out."""
    text = device.run(f"{{ {script}; }} 2>/dev/null").text.replace("\0", "")
    pairs = (line.replace("soc:firmware", "").partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs if value.strip()}


def parse_heat(found: dict[str, str]) -> Heat:
    """Take the hottest of the processor's sensors, or else the battery's."""

    def numbers(name: str, kind: str = "") -> dict[str, int]:
        return {
            key: int(value)
            for key, value in found.items()
            if key.endswith(name)
            and re.fullmatch(r"-?\d+", value)
            and re.search(kind, found.get(f"{key.removesuffix(name)}type", ""), re.IGNORECASE)
        }

    chip = _hottest(numbers("temp", "^(?!.*(trip|limit)).*(cpu|soc.therm|core|pkg|tsens)").values())
    battery = numbers("temperature").get("temperature")
    signs = {
        "the kernel is cooling the CPU": any(
            state > 0 for state in numbers("cur_state", "cpufreq|^thermal-cpu").values()
        ),
        "Android reports thermal throttling": any(numbers("Thermal Status").values()),
        "the firmware reports throttling or low voltage": any(
            key.endswith("get_throttled")
            and not value.endswith("0")  # the last digit is the present
            for key, value in found.items()
        ),
    }
    celsius = chip if chip is not None or not battery else battery / 10
    seen = tuple(sign for sign, shown in signs.items() if shown)
    return Heat(celsius, "" if chip else " (battery)", seen, numbers("scaling_max_freq"))


def _hottest(readings: Iterable[int]) -> float | None:
    """Most sensors give thousandths of a degree, some tenths or degrees; unused ones, nonsense."""
    degrees = (n / 1000 if n > 1500 else n / 10 if n > 150 else n for n in readings)
    return max((float(value) for value in degrees if 5 < value < 130), default=None)


def format_temperatures(before: Heat, after: Heat) -> dict[str, str]:
    readings = {"temperature before": before, "temperature after": after}
    return {key: f"{h.celsius:.1f} °C{h.sensor}" for key, h in readings.items() if h.celsius}


def warn_of_throttling(before: Heat, after: Heat) -> list[str]:
    """Return a warning if the device may have lowered its clocks during the run."""
    signs = list(dict.fromkeys(before.signs + after.signs))
    if any(limit < before.limits.get(key, 0) for key, limit in after.limits.items()):
        signs.append("its clock limit fell during the run")
    if (hottest := max(before.celsius or 0, after.celsius or 0)) >= HOT_CELSIUS:
        signs.append(f"it reached {hottest:.0f} °C")
    warning = f"The device may be throttling: {'; '.join(signs)}. Let it cool and measure again."
    return [warning] if signs else []
