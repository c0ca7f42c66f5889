import onnx
import pytest

from layerscope._optimizer.build import apply_steps
from layerscope._optimizer.engines import OWN_ENGINE
from layerscope._optimizer.steps import Replace, Rewrite
from tests.optimizer.graphs import assert_same_outputs, inputs_for, op_types, saved


@pytest.fixture
def made(tmp_path):
    """The operators after our clean-up and the steps, or None if those found nothing."""

    def make(proto, *wanted, sizes=({},), same=True):
        source, target = saved(proto, tmp_path / "in.onnx"), tmp_path / "out.onnx"
        steps = [Replace(*n.split("=")) if "=" in n else Rewrite(n, forced=True) for n in wanted]
        if not apply_steps(source, steps or [OWN_ENGINE], source, target):
            return None
        onnx.checker.check_model(target, full_check=True)
        for chosen in sizes if same else ():
            assert_same_outputs(source, target, inputs_for(proto, chosen, scale=6))
        return op_types(target)

    return make
