"""The real-time factor of a model that reads or makes sound."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from layerscope import _readers
from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._measure.generation import is_one_pass
from layerscope._readers.generative.files import read_json_beside
from layerscope._records import Run
from layerscope._request import Array, Dataset, Feeds, Loaded, Source
from layerscope._request.data.audio import RATE_INPUT, read_sound
from layerscope._request.inputs import SOUND_SUFFIXES
from layerscope._sessions.job import Job
from layerscope._sessions.session import Session

MIN_SAMPLES = 128
"""A shorter input is taken for a state or an embedding, and not for a waveform."""
WHISPER_FRAME_US = 10_000
OUTPUT_RUNS = 5

_WAVEFORM = re.compile(r"input_values|audio|wav|speech|signal|pcm", re.IGNORECASE)
_GIVE_RATE = "If this model reads sound, give --sample-rate to get its real-time factor."


class Sound(NamedTuple):
    """The microseconds of sound in one run. Where only `rate` is set, the outputs will tell."""

    length_us: float | None = None
    rate: int | None = None
    note: str | None = None


def find_sound(job: Job, source: Source, dataset: Dataset | None, rate: int | None) -> Sound:
    """`source` is the model as the user gave it, and `rate` is --sample-rate."""
    if is_one_pass(job):  # which makes no whole text
        return Sound()
    feeds = job.feeds or (_readers.feeds(job.loaded) if job.live else {})
    feeds = {name: array for name, array in feeds.items() if hasattr(array, "dtype")}  # no lists
    settings, clip = _read_settings(job.loaded), _read_clip(source, dataset)
    rate = (clip and clip.rate) or rate or _find_rate(feeds, settings)
    features = feeds.get("input_features")
    is_whisper = settings.get("model_type") == "whisper"
    if features is not None and (is_whisper or clip):
        window = features.shape[-1] * WHISPER_FRAME_US
        return _input_sound(len(features), window if is_whisper else None, clip)
    waves = {name: array for name, array in feeds.items() if _is_waveform(array)}
    named = [array for name, array in waves.items() if _WAVEFORM.search(name)]
    has_tokens = any(array.dtype.kind in "iu" and array.size > 1 for array in feeds.values())
    if not (found := named or ([] if has_tokens else list(waves.values()))):
        return Sound(rate=rate)
    if not rate:
        return Sound(note=_GIVE_RATE if named else None)
    length = found[0].shape[-1]
    return _input_sound(len(found[0]) if found[0].ndim > 1 else 1, length / rate * 1e6, clip)


def _input_sound(batch: int, window_us: float | None, clip: Sound | None) -> Sound:
    """A clip that was padded to the model's window counts with its own length."""
    length = min(filter(None, (window_us, clip and clip.length_us)))
    return Sound(batch * length)


def _is_waveform(array: Array) -> bool:
    """Whether it is floats of the shape [batch[, channels]] x samples, in one or two channels."""
    shape = array.shape
    is_long = bool(shape) and shape[-1] >= MIN_SAMPLES and all(size <= 2 for size in shape[1:-1])
    return is_long and array.dtype.kind == "f"


def _read_clip(source: Source, dataset: Dataset | None) -> Sound | None:
    """Return the length and the rate of the sound file that is timed, if there is one."""
    files = [spec.file for spec in source.inputs if spec.file]
    if dataset and not source.inputs:
        files = [next(dataset.items()).origin]
    for file in map(Path, files):
        if file.suffix.lower() in SOUND_SUFFIXES and file.is_file():
            wave, rate = read_sound(file, str(file), None)
            return Sound(len(wave) / rate * 1e6, rate)
    return None


def _read_settings(loaded: Loaded) -> Mapping[str, object]:
    """Read a Hugging Face config, or an ONNX file's metadata and the JSON files beside it."""
    if hasattr(config := getattr(loaded.module, "config", None), "to_dict"):
        return dict(config.to_dict())  # type: ignore[union-attr]
    if loaded.format != "onnx" or not loaded.path:
        return {}
    from layerscope._readers.onnx import read_metadata

    voice = read_json_beside(loaded.path, f"{loaded.path.name}.json").get("audio")  # Piper's
    return {
        **read_json_beside(loaded.path, "config.json"),
        **read_json_beside(loaded.path, "preprocessor_config.json"),
        **(voice if isinstance(voice, dict) else {}),
        **read_metadata(loaded),
    }


def _find_rate(feeds: Feeds, settings: Mapping[str, object]) -> int | None:
    given = [a.item() for n, a in feeds.items() if RATE_INPUT.fullmatch(n) and a.size == 1]
    stated = (
        str(value) for value in (*given, *map(settings.get, ("sample_rate", "sampling_rate")))
    )
    return next((int(text) for text in stated if text.isdecimal() and int(text) >= 1000), None)


def measure_output_sound(session: Session, sound: Sound) -> Sound:
    """Take the median length of some runs, as a voice may draw its durations at random."""
    if sound.length_us or not sound.rate:
        return sound
    with suppress(LayerscopeError, ValueError):  # a runner gives no outputs, or none is a waveform
        runs = (filter(_is_waveform, session.infer().values()) for _ in range(OUTPUT_RUNS))
        waves = [max(outputs, key=lambda wave: wave.shape[-1]) for outputs in runs]
        samples = median(wave.shape[-1] * (len(wave) if wave.ndim > 1 else 1) for wave in waves)
        return Sound(samples / sound.rate * 1e6)
    return sound


def add_real_time_factor(run: Run, sound: Sound) -> Run:
    if not (sound.length_us and run.total_us):
        return replace(run, notes=(*run.notes, sound.note)) if sound.note else run
    notes = run.notes
    if run.generation:
        tokens = units.plural(run.generation.new_tokens, "token")
        notes += (f"The real-time factor is for a text of {tokens}. Set that with --generate.",)
    factor = run.total_us / sound.length_us
    return replace(run, audio_us=sound.length_us, real_time_factor=factor, notes=notes)
