"""A folder with a JSON report for each finished model, from which a sweep resumes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from layerscope import _render
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, cache_folder, write_text
from layerscope._measure.sweep.task import Task
from layerscope._readers.formats import file_format
from layerscope._records import ReportData, codec
from layerscope._request import InputSpec, make_array, parse_inputs

_WEIGHT_SUFFIXES = (".onnx.data", ".onnx_data", ".bin", ".pdiparams")


class Store:
    """With no `folder`, results lie in the cache only until the sweep has finished."""

    def __init__(self, folder: PathLike | None, tasks: Sequence[Task]) -> None:
        self._kept = folder is not None
        self.folder = Path(folder).expanduser() if folder else cache_folder("sweeps")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LayerscopeError(
                f"Can't keep results in {folder}: {error.strerror}. Give --store a folder."
            ) from error
        self._paths = {task.model: self.folder / _file_name(task) for task in tasks}

    def get(self, task: Task) -> ReportData | None:
        """Return None if the work was never done or failed, or its file is damaged or empty."""
        try:
            report = codec.decode(ReportData, json.loads(self._paths[task.model].read_bytes()))
        except (OSError, ValueError, RecursionError):
            return None
        failed = any(run.error for run in report.runs) or any(m.error for m in report.models)
        has_result = (
            any(run.total_us or run.kernels for run in report.runs)
            if task.command == "bench"
            else any(model.totals.params is not None for model in report.models)
        )
        return report if has_result and not failed else None

    def put(self, task: Task, report: ReportData) -> None:
        write_text(self._paths[task.model], _render.render(report, "json"))

    def finish(self) -> None:
        if not self._kept:
            for path in self._paths.values():
                path.unlink(missing_ok=True)


def _file_name(task: Task) -> str:
    """Return a name that changes with the options, and with the files that they name.

    Stores outlive releases, so a new option must leave the name alone while it is not used.
    """
    options = {
        name: value
        for name, value in task.options.items()
        if value is not None and value is not False and name != "timeout"
    }
    files = [task.model.rpartition(".py:")[0] + ".py", task.model.removeprefix("hf:")]
    named = ("checkpoint", "calibration", "runner", "tokenizer", "chip")
    files += [str(options.get(name, "")) for name in named]
    parts = [task.command, task.model, parse_inputs(task.input), options, [*_stamps(files)]]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=_plain).encode())
    readable = re.sub(r"[^\w.]+", "-", task.model, flags=re.ASCII)[-60:].strip("-.")
    return f"{readable}-{digest.hexdigest()[:16]}.json"


def _stamps(names: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the size and age of each file, of its weights beside it, and of a folder's files."""
    for path in [Path(name) for name in names if name and os.path.exists(name)]:
        beside = [path.parent / (path.stem + suffix) for suffix in _WEIGHT_SUFFIXES]
        beside += [file for file in _list_external_data(path) if file not in beside]
        for file in sorted(path.iterdir()) if path.is_dir() else [path, *beside]:
            if file.is_file():
                status = file.stat()
                yield file.name, status.st_size, status.st_mtime_ns


def _list_external_data(path: Path) -> Sequence[Path]:
    """Return the weight files that an ONNX model names. They may have any names."""
    with suppress(LayerscopeError):  # a damaged model gets its message in its own row
        if path.is_file() and file_format(path) == "onnx":
            from layerscope._onnx.file import onnx_files

            return onnx_files(path)[1:]
    return ()


def _plain(value: object) -> object:
    if isinstance(value, InputSpec):
        if value.file:
            return [value.name, value.file, [*_stamps([value.file])]]
        data = None if value.data is None else hashlib.sha256(make_array(value).tobytes())
        return [value.name, value.shape, value.dtype, data and data.hexdigest(), value.items]
    return dict(value) if isinstance(value, Mapping) else str(value)
