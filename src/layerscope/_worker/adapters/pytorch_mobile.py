"""Runs a .ptl file in the lite interpreter, which torch's wheel includes."""

from __future__ import annotations

import importlib

import torch
from torch.jit.mobile import _load_for_lite_interpreter

from . import Arrays, Json, Spec
from .torch import to_arrays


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

    def run(self) -> object:
        with torch.no_grad():
            return self._module(*self._inputs)

    def infer(self, feeds: Arrays) -> Arrays:
        self._inputs = [torch.from_numpy(array) for array in feeds.values()]
        return to_arrays(self.run())

    def facts(self) -> Json:
        return {"threads": self._threads, "environment": {"torch": str(torch.__version__)}}
