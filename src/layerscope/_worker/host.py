"""Facts about the machine and the process that the worker runs in."""

from __future__ import annotations

import os
import platform
import re
import sys


def _field(path: str, names: str) -> str | None:
    try:
        with open(path, errors="replace") as file:
            found = re.search(rf"^(?:{names})\s*:\s*(.+)$", file.read(), re.MULTILINE)
    except OSError:
        return None
    return found.group(1).strip() if found else None


def processor() -> str:
    name = _field("/proc/cpuinfo", "model name|Hardware|Model") or platform.processor()
    return f"{name or 'unknown'} ({platform.machine()}, {usable_cores()} cores)"


def pin_to_cores(cores: list[int]) -> None:
    if sys.platform == "win32":
        import psutil

        psutil.Process().cpu_affinity(cores)
    elif hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    else:
        raise RuntimeError("This system can't pin a process to cores. Leave --cores out.")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        import psutil

        return len(psutil.Process().cpu_affinity())
    return os.cpu_count() or 1


def waited_us() -> float:
    """How long this thread has been ready to run with no core free; 0 where that is not told."""
    try:
        with open("/proc/thread-self/schedstat") as file:
            return int(file.read().split()[1]) / 1000
    except (OSError, ValueError, IndexError):
        return 0.0


def peak_memory_bytes() -> int | None:
    """The most that was ever resident. On Linux, getrusage would include the parent's peak."""
    peak = _field("/proc/self/status", "VmHWM")
    if peak:
        return int(peak.split()[0]) * 1024
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if sys.platform == "darwin" else None


def gpu_used_bytes(index: int) -> int | None:
    """Memory in use on a GPU by NVML, all processes together; None without nvidia-ml-py."""
    try:
        import pynvml

        pynvml.nvmlInit()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[index].strip() if visible else str(index)
        if chosen.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(chosen))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(chosen)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    except Exception:  # the figure is optional, and NVML fails in many ways
        return None
