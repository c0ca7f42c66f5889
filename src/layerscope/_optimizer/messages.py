"""What the user should know about the optimiser's result."""

from collections.abc import Iterator, Sequence

from layerscope._base.errors import install_command
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._optimizer import probes
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.steps import Float16, Quantize, Replace, Step
from layerscope._records import Candidate, Check


def explain_choice(store: CandidateStore, winner: CandidateFile, row: Candidate) -> str:
    if winner is store.original:
        return "nothing that passed was faster, or as fast and smaller"
    if row.ratio and row.ratio.verdict == "faster":
        return "it is the fastest that passed the checks"
    if any(step in winner.steps for step in store.options.required):
        return "it has the changes that were asked for"
    if winner.timing_key == store.original.timing_key:
        return "it has fewer nodes, and the runtime executes the same kernels for it"
    return "it measured no slower than the original, and needs no more memory"


def describe_outputs(store: CandidateStore, winner: CandidateFile) -> str:
    (_, max_abs, relative), reference = winner.outcome, store.reference
    if winner.path == store.original.path:
        return "the graph is the original's, unchanged"
    resized = sum(case.resized for case in reference.cases)
    sizes = f", {resized} of them of other sizes" if resized else ""
    text = f"outputs {'agree' if max_abs else 'are equal'} on {len(reference.cases)} inputs{sizes}"
    if max_abs:
        text += f" (relative error {relative:.1e}, largest difference {max_abs:.1e})"
    if reference.ignores_input:
        text += ", but they hardly depend on the input, so this says little"
    return text


def notes(store: CandidateStore, winner: CandidateFile, options: OptimizeOptions) -> Iterator[str]:
    yield from store.notes
    model = read_structure(store.original.path)
    if options.fix_shapes and (shapes := probes.describe_shapes(store.feeds)):
        yield f"The inputs are now fixed at {shapes}."
    elif probes.free_axes(model.graph):
        yield "Dynamic dimensions stay dynamic. --fix-shapes fixes them, which may fold more."
        if not any(case.resized for case in store.reference.cases):
            yield "The original ran at none of the other sizes tried, so one size was checked."
    defaults = {port.name for port in model.graph.input} & {t.name for t in model.graph.initializer}
    if defaults and model.ir_version >= 4:
        yield (
            f"{len(defaults)} of the weights are also inputs, which callers may override, so they "
            f"were not folded. If they are plain weights, add --apply {FREEZE}."
        )
    if options.missing_engines:
        missing = ", ".join(engine.name for engine in options.missing_engines)
        yield f"Not installed, so not tried: {missing}. To add: {install_command('optimize')}"
    for file in onnx_files(winner.path)[1:]:
        yield f"The weights are in {file.name}, which must stay beside the model under that name."
    if winner.has(Float16):
        yield (
            "The error was measured on the CPU, which keeps many results in float32. Where all are "
            "float16 it can be larger, and values beyond 65,504 overflow."
        )
    if options.int8 and not (options.calibration or options.data):
        yield "Without --data, int8 is only dynamic, which seldom suits convolutions."
    if store.deadline.reached:
        yield f"The limit of {options.time_limit:g} s ended the search. This is the best so far."


def warnings(
    rows: Sequence[Candidate], winner: CandidateFile, options: OptimizeOptions
) -> Iterator[str]:
    for step in (*options.required, *[Quantize()] * options.int8):
        if step not in winner.steps and step.name not in options.apply:
            yield f"The result is without {step.name}: {_explain_absence(step, rows)}."
    if replaced := [step.name for step in winner.steps if isinstance(step, Replace)]:
        yield (
            f"With {' and '.join(replaced)} the result computes something else and needs "
            "retraining. It shows the speed-up after retraining: do not deploy it."
        )


def check_applied_steps(
    rows: Sequence[Candidate], winner: CandidateFile, options: OptimizeOptions, subject: str
) -> Iterator[Check]:
    """Fail a check for each step of `--apply` that the result lacks."""
    for step in options.required:
        if step not in winner.steps and step.name in options.apply:
            reason = _explain_absence(step, rows)
            yield Check("apply", subject, False, f"it is without {step.name}: {reason}")


def _explain_absence(step: Step, rows: Sequence[Candidate]) -> str:
    tried = [row for row in rows if step.name in row.steps]
    left_out = [row for row in tried if not row.passed]
    if not tried:
        return "the model has nothing for it to change"
    if len(left_out) == len(tried) or (left_out and isinstance(step, Quantize)):
        last = left_out[-1]
        outcome = {"failed": "failed", "skipped": "was skipped"}.get(
            last.status or "", "was refused"
        )
        return f"{last.name} {outcome}, as {(last.reason or '').rstrip('.')}"
    if isinstance(step, Quantize):
        return "it is no faster here than the best float model. --apply int8 writes it anyway"
    return "it did not pass the checks together with the other changes"
