"""The one result that every command produces and every renderer reads."""

from dataclasses import dataclass

from layerscope._records.generation import Fit
from layerscope._records.model import Model
from layerscope._records.precision import LayerPrecision
from layerscope._records.run import Roofline, Run
from layerscope._records.verdicts import Candidate, Check, Comparison, Finding

SCHEMA = 1


@dataclass(frozen=True, slots=True)
class View:
    """Which rows a table shows. It changes no figure, and JSON always holds every row."""

    depth: int | None = None
    ops: bool = False
    sort: str | None = None
    top: int | None = None
    fold: bool = True


@dataclass(frozen=True)
class ReportData:
    """`command` made it. A run belongs to the model of the same name, if there is one.

    `roofline` is the bound for a model that was not run. `output` is the file that was written.
    """

    command: str
    models: tuple[Model, ...] = ()
    runs: tuple[Run, ...] = ()
    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    comparison: Comparison | None = None
    roofline: Roofline | None = None
    output: str | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    view: View = View()
    output_precision: str | None = None
    layer_precisions: tuple[LayerPrecision, ...] = ()
    fit: Fit | None = None

    def model_of(self, run: Run) -> Model | None:
        """Return the run's model. One name may have been counted at several batches and sizes."""
        named = [model for model in self.models if model.name == run.model]
        if len(named) > 1 and run.size:
            named = [model for model in named if run.size in _input_shape(model)[1:]]
        if len(named) > 1:
            named = [model for model in named if _input_shape(model)[:1] == (run.batch,)]
        return named[0] if named else None


def _input_shape(model: Model) -> tuple[int, ...]:
    return (model.inputs[0].shape or ()) if model.inputs else ()
