"""Runs a .ptl file in the lite interpreter, which torch's wheel includes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch
from torch.jit.mobile import _load_for_lite_interpreter

from . import Spec, flatten
from .torch import as_array

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._threads = spec.threads or torch.get_num_threads()
        torch.set_num_threads(self._threads)
        self._inputs = [torch.from_numpy(array) for array in spec.feeds.values()]
        try:
            self._module = _load_for_lite_interpreter(spec.files[0])
        except RuntimeError as error:
            if "torchvision::" not in str(error):
                raise
            importlib.import_module("torchvision")  # registers its operators
            self._module = _load_for_lite_interpreter(spec.files[0])

    def run(self) -> Any:
        with torch.no_grad():
            return self._module(*self._inputs)

    def outputs(self) -> list[NDArray[Any]]:
        return [as_array(tensor) for tensor in flatten(self.run(), torch.is_tensor)]

    def facts(self) -> dict[str, Any]:
        return {"threads": self._threads, "environment": {"torch": str(torch.__version__)}}
