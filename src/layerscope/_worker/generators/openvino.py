"""Generates on OpenVINO. Two requests take turns, and each reads the other's cache in place."""

from __future__ import annotations

from typing import TYPE_CHECKING

import openvino

from ..adapters import Spec
from ..adapters import openvino as plain
from .loop import GreedyLoop
from .onnx_decoder import OnnxDecoder, Values

if TYPE_CHECKING:
    from ..adapters import Array


class Adapter(GreedyLoop):
    def __init__(self, spec: Spec) -> None:
        ports = spec.options["generate"]["ports"]
        if "use_cache_branch" in ports["decode"]:  # each branch is compiled as its own model
            ports["prefill"] = ports["decode"]
            spec = spec._replace(parts={**spec.parts, "prefill": spec.files[0]})
        super().__init__(OnnxDecoder(spec, _Network), spec)


class _Network:
    def __init__(self, spec: Spec, phase: str) -> None:
        options = {**spec.options, "switches": {"use_cache_branch": phase == "decode"}}
        adapter = plain.Adapter(spec._replace(options=options))
        model, self.facts = adapter.model, adapter.facts
        self._requests = [model.create_infer_request() for _ in range(2)]
        self._inputs = {n: i for i, port in enumerate(model.inputs) for n in port.get_names()}
        self._outputs = {n: i for i, port in enumerate(model.outputs) for n in port.get_names()}

    def wrap(self, array: Array) -> openvino.Tensor:
        return openvino.Tensor(array)

    def unwrap(self, value: openvino.Tensor) -> Array:
        array: Array = value.data
        return array

    def keep(self, value: openvino.Tensor) -> openvino.Tensor:
        return openvino.Tensor(value.data)

    def call(self, inputs: Values) -> Values:
        self._requests.reverse()
        request = self._requests[0]
        for name in inputs.keys() & self._inputs.keys():  # an input that is never read may be gone
            request.set_input_tensor(self._inputs[name], inputs[name])
        request.infer(share_outputs=True)
        return {name: request.get_output_tensor(index) for name, index in self._outputs.items()}
