"""Keeps the measurements of an unfinished `characterize` beside its output, so that it resumes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from layerscope._analysis.prediction.profile import Measurement
from layerscope._base.files import write_text
from layerscope._records import codec


class Journal:
    """What an earlier run left is used only if it had the same `settings`."""

    def __init__(self, output: Path, settings: Mapping[str, object]) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self._settings = {name: str(value) for name, value in settings.items()}
        self.measurements: dict[str, Measurement] = {}
        self._lines = [json.dumps(self._settings)]
        with suppress(OSError, ValueError):  # a damaged one is only measured again
            first, *lines = self.path.read_text(encoding="utf-8").splitlines()
            for line in lines if json.loads(first) == self._settings else ():
                self._keep(codec.decode(Measurement, json.loads(line)))
        self.resumed = len(self.measurements)

    def _keep(self, measurement: Measurement) -> None:
        self.measurements[measurement.network] = measurement
        self._lines.append(json.dumps(codec.encode(measurement)))

    def add(self, measurement: Measurement) -> None:
        self._keep(measurement)
        write_text(self.path, "\n".join(self._lines))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
