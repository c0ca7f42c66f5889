"""Runs a .pte file through ExecuTorch's bindings, which take torch tensors. Option: `profile`."""

from __future__ import annotations

import importlib
import os
from importlib.metadata import version
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib

from . import Arrays, Json, Spec
from .torch import to_arrays

# fmt: off
_SCALAR_TYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32",
    7: "float64", 11: "bool", 15: "bfloat16",
}
# fmt: on


class Adapter:
    def __init__(self, spec: Spec) -> None:
        if spec.threads:
            portable_lib._unsafe_reset_threadpool(spec.threads)
        self._folder = spec.folder
        self._program = portable_lib._load_program(
            spec.files[0], enable_etdump=bool(spec.options.get("profile")), debug_buffer_size=0
        )
        name = _method_name(self._program)
        try:
            self._method = self._program.load_method(name)
        except RuntimeError:
            importlib.import_module("executorch.kernels.quantized")  # registers more operators
            self._method = self._program.load_method(name)
        self._dtypes = [getattr(torch, dtype) for _, dtype in _inputs(self._method.method_meta())]
        self._inputs = self._to_tensors(spec.feeds)

    def _to_tensors(self, feeds: Arrays) -> list[torch.Tensor]:
        arrays = enumerate(feeds.values())
        return [torch.from_numpy(array).to(self._dtypes[index]) for index, array in arrays]

    def run(self) -> object:
        return self._method(self._inputs, False)  # the outputs stay in the runtime's memory

    def infer(self, feeds: Arrays) -> Arrays:
        return to_arrays(self._method(self._to_tensors(feeds)))

    def trace(self, runs: int) -> list[Json]:
        """Return each run's events from the ETDump, as [instruction, name, microseconds]."""
        from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

        for _ in range(runs):
            self.run()
        path = os.path.join(self._folder, "trace.etdp")
        self._program.write_etdump_result_to_file(path, path + ".debug")
        with open(path, "rb") as file:
            blocks = deserialize_from_etdump_flatcc(file.read()).run_data[-runs:]
        return [
            {"events": [_event(item.profile_event) for item in block.events if item.profile_event]}
            for block in blocks
        ]

    def facts(self) -> Json:
        threads = portable_lib._threadpool_get_thread_count()
        return {"threads": threads, "environment": {"executorch": version("executorch")}}


def _event(event: Any) -> list[object]:
    name = event.name or event.delegate_debug_id_str or str(event.delegate_debug_id_int)
    return [event.instruction_id, name, (event.end_time - event.start_time) / 1000]


def _method_name(program: Any) -> str:
    names = [program.get_method_name(place) for place in range(program.num_methods())]
    return "forward" if "forward" in names else str(names[0])


def _inputs(meta: Any) -> list[tuple[tuple[int, ...], str]]:
    tensors = [meta.input_tensor_meta(place) for place in range(meta.num_inputs())]
    return [(tuple(one.sizes()), _SCALAR_TYPES.get(one.dtype(), "float32")) for one in tensors]


def declared_inputs(path: str) -> list[tuple[tuple[int, ...], str]]:
    """Return the shape and dtype of each input. A dynamic dimension is given at its largest."""
    checked = portable_lib.Verification.InternalConsistency
    program = portable_lib._load_program(path, program_verification=checked)
    return _inputs(program.method_meta(_method_name(program)))
