"""Draws one offline page. Text and plain tables are in the HTML, and scripts draw the rest."""

import functools
import json
from dataclasses import replace
from html import escape
from importlib.resources import files

import jinja2
from markupsafe import Markup

from layerscope._base import units as units
from layerscope._records import ReportData
from layerscope._render.blocks import Block, Facts, Table, printable
from layerscope._render.document import detailed_model, kernel_blocks, overview_blocks
from layerscope._render.html.charts import detail_charts, result_charts
from layerscope._render.html.headline import headline_figures, page_title
from layerscope._render.html.names import find_short_names, rename_models
from layerscope._render.html.trees import build_trees
from layerscope._render.sections.advice import EFFECTS, advice_blocks
from layerscope._render.sections.answer import answer_messages
from layerscope._render.sections.changes import change_blocks
from layerscope._render.sections.generation import fit_facts, phase_blocks
from layerscope._render.sections.layer_errors import layer_error_table
from layerscope._render.sections.messages import check_facts, messages
from layerscope._render.sections.models import model_facts
from layerscope._render.sections.prediction import prediction_facts

_STYLES = ("page.css", "explorer.css")
_SCRIPTS = ("format", "elements", "plot", "charts", "tree", "icicle", "graph", "table", "page")
_FRAME_HEIGHT = 720


def draw(report: ReportData) -> str:
    names = find_short_names(report)
    report = rename_models(report, names)
    trees, results, details = build_trees(report), result_charts(report), detail_charts(report)
    data = {
        "trees": [tree._asdict() for tree in trees],
        "charts": [{"id": c.id, "type": c.type, "data": c.data} for c in results + details],
    }
    paths = Facts.of("Files", *((short, path) for path, short in names.items()), folded=True)
    above, below = (
        _drop_empty(_result_blocks(report)),
        _drop_empty([*_detail_blocks(report), paths]),
    )
    return _template().render(
        report=report,
        title=page_title(report),
        answer=answer_messages(report),
        headline=headline_figures(report),
        messages=messages(report),
        results=[block for block in above if not _is_folded(block)],
        result_charts=results,
        tree_names=[tree.name for tree in trees],
        located={finding for tree in trees for finding in tree.findings},
        details=[block for block in below if not _is_folded(block)],
        folded=[block for block in above + below if _is_folded(block)],
        detail_charts=details,
        effects=EFFECTS,
        units=units,
        # With every "<" escaped, no name can close the script element or open a comment in it.
        data_json=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
        style=Markup("\n".join(map(_asset, _STYLES))),
        script=Markup("\n".join(_asset(f"{name}.js") for name in _SCRIPTS)),
    )


def draw_inline(report: ReportData) -> str:
    """Draw the page in a frame, which keeps its styles and scripts apart from a notebook's."""
    page, style = escape(draw(report)), f"width:100%;height:{_FRAME_HEIGHT}px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _result_blocks(report: ReportData) -> list[Block]:
    """Return the blocks above the findings. The checks come first if several failed."""
    checks = check_facts(report)
    blocks = [
        *phase_blocks(report),
        *fit_facts(report),
        *change_blocks(report),
        *overview_blocks(report),
        *prediction_facts(report),
    ]
    blocks += (replace(table, folded=True) for table in layer_error_table(report))
    blocks += advice_blocks(report, list_findings=False) if not report.candidates else ()
    if sum(not check.passed for check in report.checks) > 1:
        return [checks, *blocks]
    return [*blocks, replace(checks, folded=True)]


def _detail_blocks(report: ReportData) -> list[Block]:
    model = detailed_model(report)
    return [*kernel_blocks(report), *(model_facts(model) if model else ())]


def _is_folded(block: Block) -> bool:
    return isinstance(block, Facts | Table) and block.folded


def _drop_empty(blocks: list[Block]) -> list[Block]:
    return [
        block
        for block in blocks
        if not (isinstance(block, Facts) and not block.pairs)
        and not (isinstance(block, Table) and not block.columns)
    ]


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _escape_controls(value: object) -> object:
    return printable(value) if type(value) is str else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_escape_controls,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string(_asset("page.html"))
