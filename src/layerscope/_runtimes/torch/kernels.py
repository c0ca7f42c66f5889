"""Times each operator of a PyTorch model as it passes through the dispatcher."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter_ns
from typing import Any

import torch

from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._base.errors import RunError, describe
from layerscope._readers.pytorch.live import inference
from layerscope._readers.pytorch.recorder import Recorder
from layerscope._readers.pytorch.scopes import Scopes
from layerscope._records import Graph, Kernel, Op
from layerscope._sessions.job import Job
from layerscope._sessions.opening import PROFILE_WARMUP_RUNS
from layerscope._worker.adapters.torch import place_on_device
from layerscope._worker.torch_call import RepeatableCall

_NAMED_BY_DEVICE = ("normalization", "attention")
"""For these kinds, the device that the model was counted on may have other operators."""

Key = tuple[str, object, int]


class _Stopwatch(Recorder):
    """Only the operator itself is timed, not the recording around it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(Scopes([]), shape_only=False)
        self._device = device
        self.readings: dict[int, Callable[[], float]] = {}

    def _run(self, operator: Any, *rest: Any) -> Any:
        place = len(self.ops)

        def on_cpu(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter_ns()
            result = operator(*args, **kwargs)
            elapsed = perf_counter_ns() - start
            self.readings[place] = lambda: elapsed / 1000
            return result

        def on_gpu(*args: Any, **kwargs: Any) -> Any:
            stream = torch.cuda.current_stream(self._device)
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            result = operator(*args, **kwargs)
            end = stream.record_event(torch.cuda.Event(enable_timing=True))
            self.readings[place] = lambda: end.synchronize() or start.elapsed_time(end) * 1000
            return result

        return super()._run(on_gpu if self._device.type == "cuda" else on_cpu, *rest)


def time_operators(live: Any, device: torch.device, graph: Graph, runs: int) -> tuple[Kernel, ...]:
    """Return a kernel for each operator, with its median time. Changes torch's settings."""
    torch.backends.mha.set_fastpath_enabled(False)  # it would hide whole layers in one operator
    call = RepeatableCall(*live)
    call.run()
    call.reset()
    times: dict[Key, list[float]] = defaultdict(list)
    for number in range(PROFILE_WARMUP_RUNS + runs):
        stopwatch = _Stopwatch(device)
        try:
            with stopwatch.recording() as ops:
                call.run()
        finally:
            stopwatch.close()
        call.reset()
        for place, key in enumerate(_keys(ops)):
            if number >= PROFILE_WARMUP_RUNS and place in stopwatch.readings:
                times[key].append(stopwatch.readings[place]())
    counted = dict(zip(_keys(graph.ops), graph.ops, strict=True))
    pairs = [
        (replace(counted.get(key, op), op=op.op), key)
        for op, key in zip(ops, _keys(ops), strict=True)
    ]
    pairs = [
        (op, key) for op, key in pairs if key in times and (key in counted or op.kind != "view")
    ]
    kernels = [_kernel(op, median(times[key]), device) for op, key in pairs]
    return assign_kernels_to_ops(
        kernels, graph, [[op.name] if key in counted else [] for op, key in pairs]
    )


def _keys(ops: Sequence[Op]) -> Iterator[Key]:
    """The same in every run of one call: the n-th use of an operator with a result of one shape."""
    seen: Counter[tuple[str, object]] = Counter()
    for op in ops:
        alike = (
            op.kind if op.kind in _NAMED_BY_DEVICE else op.op,
            op.outputs[0].shape if op.outputs else None,
        )
        seen[alike] += 1
        yield *alike, seen[alike]


def _kernel(op: Op, time_us: float, device: torch.device) -> Kernel:
    return Kernel(
        name=op.name,
        op=op.op,
        kind=op.kind,
        time_us=time_us,
        function=op.attrs.get("function"),
        unit="GPU" if device.type == "cuda" else "CPU",
        dtype=op.outputs[0].dtype if op.outputs else None,
        input_shapes=tuple(tensor.shape for tensor in op.inputs),
        output_shapes=tuple(tensor.shape for tensor in op.outputs),
    )


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    if job.target.is_remote or graph is None:
        return ()
    device = torch.device("cuda:0" if job.target.device == "cuda" else job.target.device)
    with inference(job.loaded) as live:
        torch.set_num_threads(job.target.threads or torch.get_num_threads())
        try:
            return time_operators(place_on_device(live, device), device, graph, runs)
        except Exception as error:
            raise RunError(describe(error)) from error
