"""Notices work that a model does outside torch's operators, in numpy or in a C++ extension.

Each case becomes an operator of unknown cost, which makes the totals lower bounds.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from layerscope._readers.pytorch.recorder import Recorder
from layerscope._records import Op, Tensor

OUTSIDE_TORCH = "work outside PyTorch"
_MIN_VALUES = {"numpy": 2, "__array__": 2, "__dlpack__": 2, "data_ptr": 2, "tolist": 9}
"""The ways for values to leave torch. Fewer values than these are sizes or thresholds."""


def outside_op(number: int, path: str, inputs: Sequence[Tensor] = ()) -> Op:
    return Op(f"outside:{number}", OUTSIDE_TORCH, "unknown", path, tuple(inputs), ())


class ExitMonitor(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records each activation whose values the model takes out of torch, in a real run."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        least = _MIN_VALUES.get(getattr(function, "__name__", ""))
        if least and (args[0].is_floating_point() or args[0].is_complex()):
            ops, record = self._recorder.ops, self._recorder.record_of(args[0])
            if record.role == "activation" and (record.elements or 0) >= least:
                ops.append(outside_op(len(ops), self._recorder.scopes.current.path, [record]))
        return function(*args, **kwargs or {})


def find_outside_writes(ops: Sequence[Op], outputs: Sequence[Tensor]) -> Iterator[Op]:
    """Find memory that was allocated and read but that no operator wrote: an extension did."""
    unwritten: dict[str, Op] = {}
    read = {tensor.base or tensor.name for tensor in outputs}
    for op in ops:
        if op.kind == "view":
            if "empty" in op.op and op.outputs and _holds_floats(op.outputs[0]):
                unwritten[op.outputs[0].name] = op
        elif unwritten and not op.op.endswith("_like") and ".new_" not in op.op:
            written = op.inputs if op.kind == "unknown" or not op.outputs else op.outputs
            for tensor in written:
                unwritten.pop(tensor.base or tensor.name, None)
            read.update(tensor.base or tensor.name for tensor in op.inputs)
    for number, (name, op) in enumerate(unwritten.items(), len(ops)):
        if name in read:
            yield outside_op(number, op.path)


def _holds_floats(tensor: Tensor) -> bool:
    """torch's own functions fill integers without an operator, such as a sequence's lengths."""
    return bool(tensor.elements) and "float" in (tensor.dtype or "")
