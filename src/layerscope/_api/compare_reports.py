"""`compare` for two reports or their files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerscope._analysis import saved_reports
from layerscope._api.report import Report, load
from layerscope._base.errors import LayerscopeError
from layerscope._records import ReportData

_REPORT_START = re.compile(rb'\s*\{.*"schema"\s*:', re.DOTALL)


def is_report(given: object) -> bool:
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, ReportData)
    path = Path(os.path.expanduser(given))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    # A Paddle model is JSON too, but has its weights beside it.
    named = path.suffix == ".json" and not path.with_suffix(".pdiparams").exists()
    return bool(_REPORT_START.match(start)) or (named and b'"base_code"' not in start)


def compare_reports(a: Any, b: Any, limits: Mapping[str, float]) -> Report:
    for given in (a, b):
        if not is_report(given) and not str(given).endswith(".json"):
            raise LayerscopeError(
                "One side is a saved report and the other is not. Give two models, or save a "
                "report of the other with --save FILE.json and give the two reports."
            )
    labels = [side if isinstance(r, ReportData) else str(r) for r, side in ((a, "A"), (b, "B"))]
    labels = labels if labels[0] != labels[1] else ["A", "B"]
    before, after = (r if isinstance(r, ReportData) else load(r) for r in (a, b))
    return Report(**vars(saved_reports.compare_reports(before, after, labels, limits)))
