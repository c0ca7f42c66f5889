"""The worker for a model that has no file: builds it from the user's words, then serves."""

import importlib
import pickle
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from layerscope import _readers, _runtimes
from layerscope._worker.server import serve
from layerscope._worker.worker import Worker


def main() -> None:
    sys.path[:], source, target = pickle.loads(Path(sys.argv[1]).read_bytes())
    if package := _readers.ZOOS.get(str(source.model).partition(":")[0]):
        with suppress(ImportError):  # imports are no part of the load time
            importlib.import_module(package)

    def load_module() -> Any:
        loaded = _readers.load(source, run=True)
        job = _runtimes.prepare(loaded, target, Path(tempfile.gettempdir()))
        assert job.live
        return held.enter_context(job.live(False))  # a copy would count as the model's memory

    with ExitStack() as held:
        serve(lambda: Worker(load_module))


if __name__ == "__main__":
    main()
