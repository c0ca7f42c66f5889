"""Short ways to write ONNX models, and ONNX Runtime as the judge of their shapes."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import layerscope
from layerscope import _readers
from layerscope._request import Source, parse_inputs

node = helper.make_node
BOOL, FLOAT, INT32, INT64 = (
    TensorProto.BOOL,
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
)


def ms(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def ports(spec):
    """A dict of name to shape or (dtype, shape), or a list of names with no stated type."""
    if not isinstance(spec, dict):
        return [onnx.ValueInfoProto(name=name) for name in spec]
    return [
        helper.make_tensor_value_info(name, *(one if isinstance(one, tuple) else (FLOAT, one)))
        for name, one in spec.items()
    ]


def graph(nodes, inputs, outputs=("y",), weights=None, stated=None):
    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()]
    return helper.make_graph(
        nodes, "net", ports(inputs), ports(outputs), stored, value_info=ports(stated or {})
    )


def model(nodes, inputs, outputs=("y",), weights=None, stated=None, opset=17, ir=10, functions=()):
    domains = {one.domain for one in nodes} - {""}
    return helper.make_model(
        graph(nodes, inputs, outputs, weights, stated),
        opset_imports=[helper.make_opsetid("", opset)]
        + [helper.make_opsetid(domain, 1) for domain in sorted(domains)],
        ir_version=ir,
        functions=functions,
    )


def counted(net, inputs=None, **options):
    return layerscope.summary(net, inputs, **options).models[0]


def loaded(net, inputs=None, **options):
    return _readers.load(Source(net, parse_inputs(inputs), **options), run=False)


def read(net, inputs=None, **options):
    return _readers.read(loaded(net, inputs, **options))


def session(path, optimise=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def assert_shapes_are_real(net, inputs=None):
    """Every value of the main graph has the shape and dtype that a real run gives it."""
    opened = loaded(net, inputs)
    result = _readers.read(opened)
    assert not [text for text in result.notes + result.warnings if "running the model" in text]
    ours = {tensor.name: tensor for op in result.ops for tensor in op.outputs}
    whole = onnx.load(opened.path)
    names = [name for one in whole.graph.node for name in one.output if name in ours]
    del whole.graph.output[:], whole.graph.value_info[:]
    whole.graph.output.extend(ports(names))
    real = session(whole.SerializeToString()).run(None, _readers.feeds(opened))
    assert names
    assert {name: (ours[name].shape, ours[name].dtype) for name in names} == {
        name: (array.shape, array.dtype.name) for name, array in zip(names, real, strict=True)
    }
