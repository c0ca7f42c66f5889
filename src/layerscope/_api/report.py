"""The public `Report` class, and loading a saved report."""

import json
import math
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from layerscope import _render
from layerscope._base.errors import LayerscopeError, require
from layerscope._base.files import PathLike, check_input_file, write_text
from layerscope._records import SCHEMA, Layer, Model, ReportData, Totals, Uncounted, codec
from layerscope._records.integrity import check_integrity
from layerscope._render.rows import check_view

if TYPE_CHECKING:
    import pandas

MAX_REPORT_BYTES = 2 * 10**9
_MAX_DIGITS = 60


class Report(ReportData):
    """The result of any layerscope function. Its attributes are the keys of the JSON report."""

    @property
    def totals(self) -> Totals:
        """The totals of the first model, which for most reports is the only one."""
        return self._model().totals

    @property
    def uncounted(self) -> list[Uncounted]:
        """The first model's operators with no known cost. They make its totals lower bounds."""
        return list(self._model().uncounted)

    @property
    def layers(self) -> list[Layer]:
        """The layers of the first model, depth first, the model itself at the start."""
        return list(self._model().layers)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report, as plain lists and dicts."""
        return codec.encode_report(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """The main table, as in the CSV output. Needs the extra `pandas`."""
        return require("pandas", "pandas").DataFrame(_render.main_table(self))

    def save(self, path: PathLike) -> None:
        """Write the report in the format that the name ends with.

        The endings are .json, .csv, .md, .html, .trace.json (Perfetto) and .graph.json (Model
        Explorer).
        """
        write_text(path, _render.render(self, _render.format_of(path)) + "\n")

    def __str__(self) -> str:
        return _render.render(self, "table")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return _render.render_inline_html(self)

    def _model(self) -> Model:
        return self.models[0] if self.models else Model("")


def load(path: PathLike) -> Report:
    """Open a report that was saved as JSON, by this release or any earlier one."""
    file = check_input_file(path, "report", max_bytes=MAX_REPORT_BYTES)
    remedy = "Give a file that was written with --save FILE.json."
    try:
        content = json.loads(
            file.read_bytes(),
            parse_int=_parse_int,
            parse_float=_parse_float,
            parse_constant=_parse_float,
        )
    except (ValueError, RecursionError) as error:
        raise LayerscopeError(f"{file} is not complete, valid JSON. {remedy}") from error
    schema = content.get("schema") if isinstance(content, dict) else None
    if not isinstance(schema, int) or schema < 1:
        raise LayerscopeError(f"{file} is not a layerscope report. {remedy}")
    if schema > SCHEMA:
        raise LayerscopeError(
            f"{file} has schema {schema}, and this layerscope reads up to schema {SCHEMA}. "
            "Upgrade layerscope to open it."
        )
    try:
        data = codec.decode(ReportData, content)
        check_integrity(data)
        check_view(data.view, timed=True, predicted=True)
    except (ValueError, LayerscopeError) as error:
        raise LayerscopeError(f"{file} is a damaged report ({error}). {remedy}") from error
    return Report(**{field.name: getattr(data, field.name) for field in fields(data)})


def _parse_int(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError("a number is too large")
    return int(text)


def _parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("a number is not finite")
    return value
