"""Draws one offline page. Text and plain tables are in the HTML, and scripts draw the rest."""

import functools
import json
from html import escape
from importlib.resources import files

import jinja2
from markupsafe import Markup

from layerscope._base import units as units
from layerscope._records import ReportData
from layerscope._render.blocks import Block, Facts, Table, printable
from layerscope._render.document import detailed_model, kernel_blocks, overview_blocks
from layerscope._render.html.charts import chart_data
from layerscope._render.html.headline import headline, title
from layerscope._render.html.trees import trees
from layerscope._render.sections.advice import EFFECTS, MARGIN, advice_blocks
from layerscope._render.sections.changes import change_blocks
from layerscope._render.sections.messages import check_facts, messages
from layerscope._render.sections.models import model_facts

_SCRIPTS = ("format.js", "plot.js", "charts.js", "icicle.js", "table.js", "page.js")
_FRAME_HEIGHT = 720


def draw(report: ReportData) -> str:
    data = {"trees": trees(report), **chart_data(report)}
    return _template().render(
        report=report,
        title=title(report),
        headline=headline(report),
        messages=messages(report),
        verdicts=_drop_empty([*advice_blocks(report, list_findings=False)]),
        changes=_drop_empty(
            [*change_blocks(report), *overview_blocks(report), check_facts(report)]
        ),
        details=_drop_empty(_details(report)),
        effects=EFFECTS,
        margin=MARGIN if any(run.samples_us for run in report.runs) else None,
        units=units,
        data=data,
        # With every "<" escaped, no name can close the script element or open a comment in it.
        data_json=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
        style=Markup(_asset("page.css")),
        script=Markup("\n".join(map(_asset, _SCRIPTS))),
    )


def draw_inline(report: ReportData) -> str:
    """Draw the page in a frame, which keeps its styles and scripts apart from a notebook's."""
    page, style = escape(draw(report)), f"width:100%;height:{_FRAME_HEIGHT}px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _details(report: ReportData) -> list[Block]:
    model = detailed_model(report)
    return [*kernel_blocks(report), *(model_facts(model) if model else ())]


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
