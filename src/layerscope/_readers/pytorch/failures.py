"""Explains an exception from the model's forward pass."""

from layerscope._base.errors import LayerscopeError
from layerscope._readers import blame
from layerscope._readers.pytorch import calls, programs
from layerscope._readers.pytorch.recorder import Recorder


class ForwardError(LayerscopeError):
    """The model's own code raised an exception, in the layer `path`."""

    path = ""


def forward_error(
    error: BaseException, recorder: Recorder, inputs: str, train: bool
) -> ForwardError:
    """Name the layer and the cause. Advise on --input only if the inputs can be the cause."""
    failure, where = recorder.scopes.failure, "The model"
    if failure and failure.path:
        shapes = ", ".join(calls.shape_text(s) for s in failure.input_shapes if s is not None)
        where = f"The layer {failure.path} ({failure.type})" + (shapes and f", given {shapes},")
    cause = programs.describe_cause(error, recorder.error).rstrip(".")
    if blame.is_input_error(error) and not (failure and _ignores_inputs(failure.error, recorder)):
        advice = (
            f"Give shapes and types that it accepts{' in training mode' * train} with --input, "
            "the batch included (1x3x224x224, 1x128:int64)."
        )
    else:
        advice = blame.advise_on_model_error(error)
    explained = ForwardError(
        f"{where} raised {cause}. The model's inputs were {inputs or 'none'}. {advice}"
    )
    explained.path = failure.path if failure else ""
    return explained


def _ignores_inputs(error: BaseException, recorder: Recorder) -> bool:
    """Return whether an operator failed on weights alone, which no other input would change."""
    operands = recorder.failed_operands if error is recorder.error else ()
    return bool(operands) and all(tensor.role == "weight" for tensor in operands)
