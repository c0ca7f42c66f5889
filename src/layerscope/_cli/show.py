from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

import layerscope
from layerscope._cli import options as o
from layerscope._cli.output import TABLE, Format, Save, deliver
from layerscope._records import View
from layerscope._render.rows import check_view


def command(
    report: Annotated[Path, Argument(metavar="REPORT.json", help="A report saved as JSON.")],
    depth: o.Depth = None,
    ops: o.Ops = False,
    sort: o.Sort = None,
    top: o.Top = None,
    no_fold: o.NoFold = False,
    format: Format = TABLE,
    save: Save = None,
) -> None:
    """Render a saved report again, as it was or with other rows."""

    def work() -> layerscope.Report:
        saved = layerscope.load(report)
        view = check_view(View(depth, ops, sort, top, not no_fold), timed=bool(saved.runs))
        return saved if view == View() else replace(saved, view=view)

    deliver(work, format, save)
