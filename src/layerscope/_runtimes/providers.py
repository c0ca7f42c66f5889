"""Gives a job its provider, and finds which layers that provider takes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._records import Fallback, Kernel, Placement, kernel_title
from layerscope._request import Target
from layerscope._sessions.job import Job, Provider, Runtime

_PLACEMENT_RUNS = 5


def find_provider(runtime: Runtime, target: Target) -> Provider | None:
    """Return the provider that a target names, or refuse one that the runtime never has."""
    if target.provider is None:
        return None
    if target.device.startswith("cuda"):
        raise LayerscopeError("--provider chooses the unit by itself. Leave out --device cuda.")
    if provider := runtime.providers.get(target.provider_name):
        return provider
    choices = f"Use one of: {', '.join(runtime.providers)}." if runtime.providers else ""
    raise LayerscopeError(
        f"{runtime.name} has no provider '{target.provider_name}'. "
        + (choices or "It has none to choose from: leave out --provider, or use another --runtime.")
    )


def add_provider(job: Job, provider: Provider, timeout: float | None) -> Job:
    """Return the job on a provider. Raise RunError unless that really takes some of its layers."""
    options, name = job.target.provider_options, job.target.provider_name
    if provider.threads_option and job.target.threads:
        options.setdefault(provider.threads_option, str(job.target.threads))
    job = job.with_options(provider=provider.name, provider_options=options)
    if not (provider.splits and job.runtime.kernels):
        return job
    progress.step(f"Finding the layers that {name} takes")
    graph = _readers.read(job.loaded) if _readers.can_read(job.loaded) else None
    kernels = job.runtime.kernels(job, graph, _PLACEMENT_RUNS, timeout)
    if not any("delegated" in kernel.details for kernel in kernels):
        raise RunError(
            f"What runs {job.runtime.name} here does not say whether {name} takes any layer, so "
            "its time could be the CPU's. Use a device that has Python, or another --runner."
        )
    placement = _find_placement(kernels)
    if not placement.parts:
        raise RunError(
            f"{name} took no layer of {job.loaded.name}, so all of it would run on the CPU. Check "
            "that the device has that unit, and that it supports this precision and these sizes."
        )
    return replace(job, placement=placement)


def _find_placement(kernels: Sequence[Kernel]) -> Placement:
    """Count the parts by the kernels' own numbers if they have them, and else by their order."""
    working = [kernel for kernel in kernels if not kernel.inserted]
    runs = [list(run) for taken, run in groupby(working, key=_is_delegated) if taken]
    numbers = {k.details["part"] for run in runs for k in run if "part" in k.details}
    left = (kernel for kernel in working if not _is_delegated(kernel))
    fallbacks = tuple(Fallback(kernel_title(k), k.op, k.time_us) for k in left)
    return Placement(len(numbers or runs), fallbacks, sum(k.time_us or 0 for k in kernels) or None)


def _is_delegated(kernel: Kernel) -> bool:
    return bool(kernel.details.get("delegated"))
