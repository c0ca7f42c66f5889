"""The worker for a model that has no file. It builds the model again from what the user typed."""

import importlib
import pickle
from contextlib import ExitStack, suppress

from layerscope import _readers
from layerscope._worker.server import serve
from layerscope._worker.worker import Worker


class _SourceWorker(Worker):
    def set_source(self, request: bytes) -> None:
        source, live = pickle.loads(request)
        if package := _readers.ZOOS.get(str(source.model).partition(":")[0]):
            with suppress(ImportError):  # imports are no part of the load time
                importlib.import_module(package)
        self._contexts = ExitStack()
        self._with_values = live.with_values
        # The weights are not copied, as a copy would count as the model's memory.
        self._load_module = lambda: self._contexts.enter_context(
            live.enter(_readers.load(source, run=True), False)
        )


if __name__ == "__main__":
    serve(_SourceWorker)
