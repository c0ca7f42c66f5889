"""Generates on ONNX Runtime. IO binding keeps the cache there, and on the GPU if that is used.

With the option `shared_cache`, each present.* is written into the buffer of its past.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxruntime import OrtValue

from ..adapters import Spec
from ..adapters import onnxruntime as plain
from .loop import GreedyLoop
from .onnx_decoder import OnnxDecoder, Values, is_own_cache, present_name

if TYPE_CHECKING:
    from ..adapters import Array


class Adapter(GreedyLoop):
    def __init__(self, spec: Spec) -> None:
        super().__init__(OnnxDecoder(spec, lambda part, phase: _Network(part)), spec)


class _Network:
    def __init__(self, spec: Spec) -> None:
        adapter = plain.Adapter(spec)
        self._session, self.facts = adapter.session, adapter.facts
        self._device = ("cpu", 0) if spec.gpu is None else ("cuda", spec.gpu)
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._is_shared = bool(spec.options.get("shared_cache"))

    def wrap(self, array: Array) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(array, *self._device)

    def unwrap(self, value: OrtValue) -> Array:
        array: Array = value.numpy()
        return array

    def keep(self, value: OrtValue) -> OrtValue:
        return value

    def call(self, inputs: Values) -> Values:
        binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        shared = {present_name(n): inputs[n] for n in inputs if self._is_shared and is_own_cache(n)}
        for name in self._outputs:
            if name in shared:
                binding.bind_ortvalue_output(name, shared[name])
            else:
                binding.bind_output(name, *(("cpu", 0) if name == "logits" else self._device))
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # `get_outputs` would tie each value to its binding, and so to every earlier cache.
        values = binding.get_outputs_as_ortvaluevector()
        return {**{n: OrtValue(values[i]) for i, n in enumerate(self._outputs)}, **shared}
