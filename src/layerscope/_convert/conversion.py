"""What all converters share: running outside tools, calibration data and error messages."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from layerscope import _readers
from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._base.processes import describe_exit
from layerscope._base.silence import silence
from layerscope._request import Array, Dataset, InputSpec, Loaded, Target, make_array
from layerscope._request.calibration import read_calibration

TIMEOUT_S = 3600
RANDOM_SAMPLES = 4
SCRIPTS = Path(__file__).with_name("scripts")

_RANDOM_CALIBRATION = (
    "No --calibration was given, so int8 was calibrated on random data. The time holds, but the "
    "accuracy does not: give real samples before you ship this model."
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def converting(loaded: Loaded, runtime: str) -> Iterator[None]:
    """Silence a converter in the block, and turn its failure into a RunError."""
    try:
        with silence(native=True):
            yield
    except Exception as error:
        if isinstance(error, LayerscopeError) and not isinstance(error, ConverterError):
            raise
        if _readers.can_read(loaded):
            _readers.read(loaded)  # a call that the model itself rejects is bad input, and says so
        raise RunError(
            f"Can't convert {loaded.name} for {runtime}: {_describe_cause(error).rstrip('.')}. "
            "Change that part of the model, or use another --runtime."
        ) from error


class ConverterError(RunError):
    """Holds only the cause. `converting` adds the model and the remedy."""


def unsupported(operators: Sequence[str]) -> ConverterError:
    return ConverterError(f"it has no operator for {', '.join(dict.fromkeys(operators))}")


def _describe_cause(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, ConverterError):
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return "it branches on the values in a tensor, which torch.export can't follow"
    # What follows is advice for callers of the converter.
    advice = r' \(https?://|"? There are a few things| For more info'
    return re.split(advice, describe(error, 500))[0]


def run_tool(name: str, command: Sequence[str], folder: Path, timeout: float = TIMEOUT_S) -> str:
    """Run a program with `folder` for its temporary files, and return all that it printed."""
    with tempfile.TemporaryFile() as log:
        try:
            status = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=timeout,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            raise ConverterError(f"{name} timed out after {timeout:g} s") from None
        except OSError as error:
            raise LayerscopeError(
                f"Can't start {command[0]}: {error.strerror}. Check that path."
            ) from error
        log.seek(0)
        text = _COLOURS.sub("", log.read().decode(errors="replace"))
    if status:
        how = describe_exit(status) if status < 0 else "failed"
        raise ConverterError(f"{name} {how}: {error_tail(text)}")
    return text


def error_tail(text: str) -> str:
    """Return the end of a log, starting at its last exception if it has one."""
    errors = list(re.finditer(r"^(?:E )?[\w.]*(?:Error|Exception): ", text, re.MULTILINE))
    if errors:
        return " ".join(text[errors[-1].start() :].split())[:500]
    return " ".join(text.split())[-400:] or "it said nothing"


def run_script(
    script: str,
    request: Mapping[str, object],
    folder: Path,
    python: str,
    timeout: float = TIMEOUT_S,
) -> str:
    """Runs a file of `scripts` to its end, and returns what it printed."""
    (folder / "request.json").write_text(json.dumps(request, default=os.path.abspath))
    log = run_tool("the toolkit", [python, str(SCRIPTS / f"{script}.py")], folder, timeout)
    if not (folder / "answer.json").exists():
        raise LayerscopeError(
            f"{python} did not run the converter. Give a Python interpreter with --python."
        )
    return log


def identify_install(python: str, package: str, folder: Path) -> object:
    """Return what identifies this install of a package, or None if `python` lacks it."""
    work = Path(tempfile.mkdtemp(dir=folder))
    try:
        run_script("find_package", {"package": package}, work, python)
    except ConverterError as error:
        raise LayerscopeError(
            f"{python} is no Python 3.8 or newer ({error}). Give one with --python."
        ) from error
    return json.loads((work / "answer.json").read_bytes())["found"]


def find_interpreter(python: str | None) -> str:
    """Return an absolute path. Links are kept, as a virtual environment's Python is a link."""
    found = shutil.which(os.path.expanduser(python)) if python else sys.executable
    if not found:
        raise LayerscopeError(
            f"--python {python} is not a program here. Give the interpreter itself, such as "
            "venv/bin/python."
        )
    return os.path.abspath(found)


def calibration_samples(
    target: Target, feeds: Mapping[str, Array]
) -> tuple[Sequence[Mapping[str, Array]], tuple[str, ...]]:
    """Return the batches for --int8 calibration, and a warning if they are random."""
    if not target.int8:
        return [], ()
    if isinstance(target.calibration, Dataset):
        return read_calibration(target.calibration, feeds)
    batches = [
        {name: _random_like(feeds[name], 100 * number + index) for index, name in enumerate(feeds)}
        for number in range(1, RANDOM_SAMPLES)
    ]
    return [dict(feeds), *batches], (_RANDOM_CALIBRATION,)


def _random_like(array: Array, seed: int) -> Array:
    """Return random floats on the scale of `array`. Integers stay, as they may be indices."""
    if array.dtype.kind != "f" or not array.size:
        return array
    noise = make_array(InputSpec(array.shape), seed=seed) * array.std() + array.mean()
    return np.asarray(noise.clip(array.min(), array.max()), array.dtype)


def refuse_precision_flags(target: Target, why: str, *, fp16: bool = True) -> None:
    """Refuses --int8, and --fp16 too unless that is turned off."""
    if target.int8 or (fp16 and target.fp16):
        raise LayerscopeError(f"{'--int8' if target.int8 else '--fp16'} can't be used: {why}")


def refuse_precision_flags_for_native_file(loaded: Loaded, target: Target) -> None:
    refuse_precision_flags(
        target,
        f"{loaded.name} is already converted. Give the model that it was made from, or leave the "
        "flag out.",
    )
