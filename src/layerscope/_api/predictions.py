"""`compare` and `sweep` with a chip's profile, which run nothing."""

from collections.abc import Mapping

from layerscope import _readers
from layerscope._analysis.changes import Side, build_comparison, regression_checks
from layerscope._analysis.chips import lookup_chip
from layerscope._analysis.prediction.catalog import find_profile
from layerscope._analysis.prediction.predict import analyse_and_predict
from layerscope._analysis.prediction.profile import Profile
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._measure.model_pair import load_pair_to_count
from layerscope._request import Source


def choose_profile(chip: str | None, flags: Mapping[str, object]) -> Profile | None:
    """Return the profile to predict by, or None to measure. `flags` are those for measuring.

    A name that also has peak rates was a valid --chip beside such flags before it had a profile.
    """
    if (profile := find_profile(chip)) is None:
        return None
    own = {"runtime": profile.runtime, "threads": profile.threads, "provider": profile.provider}
    given = {name: value for name, value in flags.items() if value and value != "cpu"}
    other = [name for name, value in given.items() if _as_text(value) != str(own.get(name))]
    if not other:
        return profile
    if lookup_chip(str(chip)):
        return None
    raise LayerscopeError(
        f"With the profile {profile.name} nothing is run, and the times are predicted for "
        f"{profile.describe_runtime()}. Leave out --{other[0].replace('_', '-')}, or leave out "
        "--chip to measure."
    )


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def compare_predictions(
    a: Source, b: Source, profile: Profile, limits: Mapping[str, float]
) -> Report:
    graphs = map(_readers.read, load_pair_to_count(a, b))
    before, after = (Side(analyse_and_predict(graph, profile)) for graph in graphs)
    return Report(
        "compare",
        models=(before.model, after.model),
        checks=tuple(regression_checks(before, after, None, limits)),
        comparison=build_comparison(before, after, None),
        notes=("Nothing was run, so the outputs were not compared.",),
    )
