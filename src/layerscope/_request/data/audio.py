"""Turns a sound file into a model's input."""

import re

import numpy as np

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._request.data.layout import InputLayout
from layerscope._request.inputs import Array, make_array

MAX_FRAMES = 100_000_000
RATE_INPUT = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)


def read_sound(path: object, origin: str, rate: int | None) -> tuple[Array, int]:
    """Read a file as one channel from -1 to 1, with its rate. Any other `rate` is refused."""
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(path) as file:
            if not 0 < file.frames <= MAX_FRAMES:
                raise ValueError(f"it has {file.frames:,} frames, and the limit is {MAX_FRAMES:,}")
            wave, found = file.read(dtype="float32", always_2d=True), file.samplerate
    except (RuntimeError, ValueError, OSError) as error:
        raise LayerscopeError(
            f"Can't read the sound {origin} ({describe(error, 160)}). Replace it or remove it."
        ) from error
    if rate not in (None, found):
        raise LayerscopeError(
            f"The sound {origin} is sampled at {found} Hz, but {rate} Hz is expected. Resample it."
        )
    return wave.mean(axis=1), found


class AudioEncoder:
    """Gives the waveform, padded or cut to the model's length or that of --input if there is one.

    All files must have one rate. It also goes to an input such as `sr`.
    """

    def __init__(self, layout: InputLayout) -> None:
        self._port = layout.find_port(
            "sound", lambda d: len(d) == 2 or d[1:-1] == (1,) or (len(d) == 1 and d != (1,))
        )
        dims = layout.dims(self._port) or (1, "?")
        self._rank, self._length = len(dims), dims[-1] if isinstance(dims[-1], int) else None
        self._rate_port = next(
            (p for p in layout.ports.values() if RATE_INPUT.fullmatch(p.name)), None
        )
        given = self._rate_port and layout.binding.specs.get(self._rate_port.name)
        self._rate = int(make_array(given).item()) if given and given.data is not None else None

    def describe(self) -> str:
        length = f", and padded or cut to {self._length:,} values" if self._length else ""
        return f"Sound was read as one channel from -1 to 1 at {self._rate} Hz{length}."

    def __call__(self, content: object, origin: str) -> dict[str, Array]:
        wave, self._rate = read_sound(content, origin, self._rate)
        if self._length:
            wave = np.pad(wave[: self._length], (0, max(self._length - len(wave), 0)))
        arrays = {self._port.name: wave.reshape(*[1] * (self._rank - 1), -1)}
        if port := self._rate_port:
            arrays[port.name] = np.full([1] * len(port.dims or ()), self._rate)
        return arrays
