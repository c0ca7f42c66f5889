import pytest

import layerscope
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.tracing import Tracer
from tests.readers.pytorch.more_cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", CASES)
def test_counts_match_the_formula(name):
    case = CASES[name]
    module, args, kwargs = case()
    report = layerscope.summary(module, args=args, kwargs=kwargs)
    assert (report.totals.params, report.totals.macs) == (case.params, case.macs)
    leaves_torch = name in ("reads_by_numpy", "reads_by_scripted_function")
    assert [entry.op for entry in report.uncounted] == ["work outside PyTorch"] * leaves_torch
    assert sum(layer.own_macs for layer in report.layers) == case.macs


def outline(graph):
    return [(op.op, op.path, op.attrs, op.inputs, op.outputs) for op in graph.ops]


@pytest.mark.parametrize("name", [name for name in CASES if "values" not in CASES[name].tags])
def test_shapes_alone_give_the_graph_of_a_real_run(name):
    module, args, kwargs = CASES[name]()
    by_shape = Tracer(module, shape_only=True).graph(ModelCall(args, kwargs))
    real = Tracer(module, shape_only=False).graph(ModelCall(args, kwargs))
    assert outline(by_shape) == outline(real)
    assert by_shape.modules == real.modules
