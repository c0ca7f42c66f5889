"""Decides whether an exception from a model's forward pass is about its inputs."""

import dis
import traceback
from pathlib import Path

_FRAMEWORKS = ("torch", "paddle")
_DEVICE_PACKAGES = ("torch.cuda", "torch.xpu", "torch.mps", "torch.distributed", "paddle.device")
_CHECKS = (ValueError, AssertionError, IndexError, TypeError)


def is_input_error(error: BaseException) -> bool:
    """Return whether this is how an operator or a model rejects a shape or a data type."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    if isinstance(error, NotImplementedError | RecursionError):
        return False
    if module.startswith(_DEVICE_PACKAGES):
        return False
    if isinstance(error, AttributeError):  # the model wanted a dict or a list, and got a tensor
        return "Tensor" in type(error.obj).__name__
    if isinstance(error, RuntimeError) and _is_raise_statement(error):
        return module.partition(".")[0] in (*_FRAMEWORKS, "layerscope")
    return isinstance(error, (RuntimeError, *_CHECKS))


def _is_raise_statement(error: BaseException) -> bool:
    """Return whether Python code raised the error, and not the C++ code of an operator."""
    last = error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def advise_on_model_error(error: BaseException) -> str:
    """Return a sentence that points to the last line of the model's own code that ran."""
    lines = [
        f" at {Path(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in (*_FRAMEWORKS, "layerscope")
    ]
    return f"Check the model's code{''.join(lines[-1:])}."
