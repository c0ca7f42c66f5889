"""Runs a live layer eagerly, or a saved model with Paddle Inference and its optimisations."""

from __future__ import annotations

import os
import warnings
from time import perf_counter_ns
from typing import Any, Callable

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about a compiler cache that only extensions need
    import paddle

from .. import host
from ..model_state import ModelState, Slot
from ..nesting import flatten, name_tensors
from ..paddle_errors import describe_paddle_error
from ..paddle_operators import intercept_operators
from . import Arrays, Json, Spec


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._live = spec.live
        self._threads = spec.threads or _openmp_threads() or host.usable_cores()
        self._spec = spec
        self._notes: list[str] = []
        self._state = spec.live and ModelState(_Paddle(), spec.live[0], spec.live[1:])
        if not spec.live:
            self._predictor = self._with_fallback(lambda: _predictor(spec, self._threads, True))

    def _with_fallback(self, step: Callable[[], object]) -> Any:
        """Paddle's oneDNN kernels, its default, refuse some models that its plain ones run."""
        try:
            return step()
        except Exception as error:
            if self._notes:
                raise _failure(error) from error
            self._notes.append(
                f"oneDNN was turned off, as Paddle failed with it: {describe_paddle_error(error)}."
            )
        try:
            self._predictor = _predictor(self._spec, self._threads, False)
            self._predictor.run()
        except Exception as error:
            raise _failure(error) from error
        return self._predictor

    def run(self) -> object:
        if not self._live:
            return self._with_fallback(self._predictor.run)
        paddle.base.core.set_num_threads(self._threads)  # global, and another row may share it
        layer, args, kwargs = self._live
        try:
            return layer(*args, **kwargs)
        except Exception as error:
            raise _failure(error) from error

    def reset(self) -> None:
        if self._state:
            self._state.reset(self.run)

    def infer(self, feeds: Arrays) -> Arrays:
        if self._live:
            layer, *call = self._spec.live
            call = self._spec.with_values(call, list(feeds.values())) if feeds else call
            self._live = (layer, *call)
            results = name_tensors(self.run(), paddle.is_tensor)
            return {name: tensor.numpy() for name, tensor in results.items()}
        self._spec = self._spec._replace(feeds=feeds)
        _set_inputs(self._predictor, feeds)
        self.run()
        names = self._predictor.get_output_names()
        return {name: self._predictor.get_output_handle(name).copy_to_cpu() for name in names}

    def trace(self, runs: int) -> list[Json]:
        """Return each call of an operator, with a time for each run."""
        return self._layer_calls(runs) if self._live else self._predictor_calls(runs)

    def _predictor_calls(self, runs: int) -> list[Json]:
        """A kernel runs between the hook for its last input and that for its first output."""
        events: list[tuple[int, str, str, str, list[int], int]] = []

        def hook(side: str) -> object:
            return lambda op, name, tensor: events.append(
                (perf_counter_ns(), side, op, name, list(tensor.shape), perf_counter_ns())
            )

        self._predictor.register_input_hook(hook("inputs"))
        self._predictor.register_output_hook(hook("outputs"))
        calls: dict[tuple[int, str], Json] = {}
        for _ in range(runs):
            events.clear()
            self.run()
            for place, call in enumerate(_calls(events)):
                calls.setdefault((place, call["op"]), {**call, "times_us": []})
                calls[place, call["op"]]["times_us"].append(call["time_us"])
        return list(calls.values())

    def _layer_calls(self, runs: int) -> list[Json]:
        calls: dict[str, Json] = {}

        def timed(name: str, op: str, function: Any, args: Any, kwargs: Any) -> Any:
            start = perf_counter_ns()
            result = function(*args, **kwargs)
            time_us = (perf_counter_ns() - start) / 1000
            if name not in calls:
                shapes = [list(tensor.shape) for tensor in flatten(result, paddle.is_tensor)[:1]]
                calls[name] = {"name": name, "op": op, "shapes": shapes, "times_us": []}
            calls[name]["times_us"].append(time_us)
            return result

        for _ in range(runs):
            with intercept_operators(self._live[0], timed):
                self.run()
            self.reset()
        return list(calls.values())

    def facts(self) -> Json:
        engine = "eager" if self._live else "Paddle Inference"
        return {
            "threads": self._threads,
            "notes": self._notes + (self._state.notes if self._state else []),
            "environment": {"paddle": f"{paddle.__version__} ({engine})"},
        }

    def close(self) -> None:
        """Paddle can't be asked for its number of threads. It starts with OpenMP's, or one."""
        paddle.base.core.set_num_threads(_openmp_threads() or 1)


class _Paddle:
    generator = Slot("paddle.random", paddle.get_rng_state, paddle.set_rng_state)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def is_parameter(self, tensor: paddle.Tensor) -> bool:
        return isinstance(tensor, paddle.base.framework.EagerParamBase)

    def count_parameters(self, module: paddle.nn.Layer) -> int:
        return len(module.parameters())

    def tensor_slot(self, name: str, tensor: paddle.Tensor) -> Slot | None:
        if not (tensor._is_initialized() and tensor.is_dense()):
            return None
        return Slot(name, lambda: tensor.detach().clone(), lambda old: tensor.copy_(old, True))

    def version(self, tensor: paddle.Tensor) -> int:
        return int(tensor.inplace_version)

    def equal(self, first: paddle.Tensor, second: paddle.Tensor) -> bool:
        if first.shape != second.shape or not (first.is_dense() and first._is_initialized()):
            return bool(first.shape == second.shape)
        return bool(first.numpy().tobytes() == second.numpy().tobytes())

    def native_slot(self, name: str, value: object) -> Slot | None:
        return None


def _calls(events: list[tuple[int, str, str, str, list[int], int]]) -> list[Json]:
    """An operator with no inputs has no start, and is left out."""
    calls: list[Json] = []
    call: Json = {"op": None}
    start = 0
    for entered, side, op, name, shape, left in events:
        if op != call["op"] or (side == "inputs" and call["outputs"]):
            call = {"op": op, "inputs": {}, "outputs": {}}
        if side == "outputs" and call["inputs"] and not call["outputs"]:
            call["time_us"] = (entered - start) / 1000
            calls.append(call)
        call[side][name], start = shape, left
    return calls


def _openmp_threads() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdigit() else 0


def _predictor(spec: Spec, threads: int, onednn: bool) -> paddle.inference.Predictor:
    program, weights, *_ = (*spec.files, "")
    config = paddle.inference.Config(program, weights)
    config.disable_glog_info()
    config.disable_gpu()
    if not onednn:
        config.disable_mkldnn()
    config.set_cpu_math_library_num_threads(threads)
    predictor = paddle.inference.create_predictor(config)
    _set_inputs(predictor, spec.feeds)
    return predictor


def _set_inputs(predictor: paddle.inference.Predictor, feeds: Arrays) -> None:
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)


def _failure(error: Exception) -> RuntimeError:
    return RuntimeError(f"Paddle failed: {describe_paddle_error(error)}.")
