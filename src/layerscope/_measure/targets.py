"""Chooses the rows of one model, where --runtime and --provider name more than suits it."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace

from layerscope import _runtimes
from layerscope._request import Loaded, Target

ALL_RUNTIMES = "all"


def choose_targets(loaded: Loaded, targets: Sequence[Target]) -> list[tuple[Target, bool]]:
    """Return each target with its runtime named, and whether it may be left out if it can't run.

    A provider is tried on the runtimes that have it. If none has it, that is left as an error.
    """
    rows = []
    for target in targets:
        if target.runtime == ALL_RUNTIMES:
            rows += [(replace(target, runtime=name), True) for name in _able(loaded, target)]
        else:
            name = target.runtime or _runtimes.own_runtime(loaded)
            rows.append((replace(target, runtime=name), False))
    usable = {target.provider for target, _ in rows if _has_provider(target)}
    kept: dict[str, tuple[Target, bool]] = {}
    for target, is_optional in sorted(rows, key=lambda row: row[1]):
        if _has_provider(target) or target.provider not in usable:
            kept.setdefault(repr(target), (target, is_optional))
    return list(kept.values())


def _able(loaded: Loaded, target: Target) -> list[str]:
    """List the runtimes that take the model, and that are installed or are not needed here."""
    return [
        name
        for name, runtime in _runtimes.RUNTIMES.items()
        if loaded.format in runtime.formats
        and (target.chip if runtime.toolkit else runtime.package)
        and (runtime.toolkit or target.is_remote or importlib.util.find_spec(runtime.package or ""))
    ] or [_runtimes.own_runtime(loaded)]


def _has_provider(target: Target) -> bool:
    providers = _runtimes.RUNTIMES[target.runtime].providers
    return target.provider is None or target.provider_name in providers
