from dataclasses import replace
from pathlib import Path
from typing import Any

import layerscope
from layerscope._cli import options as o
from layerscope._cli.command import argument, report_command
from layerscope._records import View
from layerscope._render.rows import check_view


def _load_with_view(report: Path, **rows: Any) -> "layerscope.Report":
    saved = layerscope.load(report)
    predicted = any(model.prediction for model in saved.models)
    view = check_view(View(**rows), timed=bool(saved.runs), predicted=predicted)
    return saved if view == View() else replace(saved, view=view)


command = report_command(
    _load_with_view,
    "Render a saved report again, as it was or with other rows.",
    argument("report", Path, "REPORT.json", "A report saved as JSON."),
    *o.ROWS,
    o.NO_FOLD,
)
