"""The public function `characterize`."""

from layerscope import _runtimes
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_output_file
from layerscope._measure.characterization.run import characterize_target
from layerscope._request import Target


def characterize(
    output: PathLike,
    *,
    runtime: str = "onnxruntime",
    device: str = "cpu",
    threads: int | None = None,
    provider: str | None = None,
    fp16: bool = False,
    time_limit: float = 300,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
) -> Report:
    """Time small networks on a runtime and device, and write a profile for `chip=` to predict by.

    It takes at most `time_limit` seconds, and resumes if it was interrupted. The report has a run
    for each network, and a model with the profile's prediction for it.
    """
    name = _runtimes.check_name(runtime)
    target = Target(
        name, device, threads, runner, python, cores, chip, fp16=fp16, provider=provider
    )
    if not 0 < time_limit < 10**6:
        raise LayerscopeError(f"--time-limit takes a number of seconds, not {time_limit}.")
    file = check_output_file(output)
    if file.suffix.lower() != ".json":
        raise LayerscopeError(f"A profile is a JSON file. Give -o {file.stem}.json.")
    return Report(**vars(characterize_target(target, file, time_limit)))
