"""The runtimes. Each is a folder that exports one `Runtime` record, and an adapter in `_worker`.

Importing this package imports no framework.
"""

import importlib.util
from dataclasses import replace
from pathlib import Path

from layerscope._base.errors import LayerscopeError, missing_extra
from layerscope._base.files import check_input_file
from layerscope._readers.formats import FORMATS
from layerscope._readers.samples import attach_data
from layerscope._request import Loaded, Target
from layerscope._runtimes import (
    executorch,
    litert,
    ncnn,
    onnxruntime,
    openvino,
    paddle,
    pytorch_mobile,
    rknn,
    torch,
)
from layerscope._runtimes.providers import add_provider, find_provider
from layerscope._sessions.job import Job, Runtime

_PACKAGES = (torch, onnxruntime, executorch, pytorch_mobile, ncnn, litert, openvino, paddle, rknn)
RUNTIMES: dict[str, Runtime] = {package.RUNTIME.name: package.RUNTIME for package in _PACKAGES}


def check_name(runtime: str) -> str:
    if str(runtime) not in RUNTIMES:
        raise LayerscopeError(f"'{runtime}' is not a runtime. Use one of: {', '.join(RUNTIMES)}.")
    return runtime


def own_runtime(loaded: Loaded) -> str:
    """Return the name of the runtime that a model runs on by default."""
    return next(name for name, entry in RUNTIMES.items() if loaded.format in entry.native_formats)


def prepare(loaded: Loaded, target: Target, folder: Path, timeout: float | None = None) -> Job:
    """Get a model ready for a target, whose runtime may be "" for the model's own.

    `folder` takes any converted files, and must last as long as the job.
    """
    target = replace(target, runtime=check_name(target.runtime or own_runtime(loaded)))
    runtime = RUNTIMES[target.runtime]
    provider = find_provider(runtime, target)
    check_target(runtime, loaded, target)  # before the conversion, which takes long
    if target.calibration is not None and loaded.format in (*runtime.converts, "onnx"):
        # A random input lies outside the calibrated range, and would fail a good model.
        loaded, samples = attach_data(loaded, target.calibration)
        loaded = replace(loaded, notes=(*loaded.notes, *samples.notes))
        target = replace(target, calibration=samples)
    job = runtime.prepare(Job(runtime, loaded, target), folder)
    if provider:
        job = add_provider(job, provider, timeout)
    if FORMATS[loaded.format].reader == "pytorch" and loaded.module is not None:
        from layerscope._readers.pytorch.live import find_batch, warn_of_state

        state = warn_of_state(loaded) if job.converted else ()
        warnings = tuple(dict.fromkeys(job.warnings + state))
        return replace(job, batch=find_batch(loaded), warnings=warnings)
    return job


def check_target(runtime: Runtime, loaded: Loaded, target: Target) -> None:
    if loaded.format not in runtime.formats:
        able = [name for name, other in RUNTIMES.items() if loaded.format in other.formats]
        raise LayerscopeError(
            f"{loaded.name} is {FORMATS[loaded.format].title}, which {runtime.name} can't run. "
            f"Use --runtime {' or '.join(able)}."
        )
    if target.device.startswith("cuda") and not runtime.cuda:
        able = [name for name, other in RUNTIMES.items() if other.cuda]
        raise LayerscopeError(
            f"{runtime.name} is not run on CUDA. Use --runtime {' or '.join(able)} for that."
        )
    if not (target.is_remote or target.runner):
        is_elsewhere = target.provider and target.python
        if runtime.package and not (is_elsewhere or importlib.util.find_spec(runtime.package)):
            raise missing_extra(runtime.package, runtime.extra)
    elif not runtime.toolkit:
        check_runner(runtime, target)


def check_runner(runtime: Runtime, target: Target) -> None:
    """Refuse a runner that is missing, or that belongs to another runtime."""
    from layerscope._sessions import remote, runner_build

    owners = {other.tool.name: name for name, other in RUNTIMES.items() if other.tool}
    owners[runner_build.NAME] = next(name for name in RUNTIMES if RUNTIMES[name].has_own_runner)
    runner = remote.find_runner(runtime, target)
    if runner and runtime.tool and (owner := owners.get(runner.name, runtime.name)) != runtime.name:
        raise LayerscopeError(
            f"{runner.name} runs {owner}, not {runtime.name}. Use --runtime {owner}, or give "
            f"--runner {runtime.tool.name} or a folder that holds the runners."
        )
    if runner:
        check_input_file(runner, "runner")
