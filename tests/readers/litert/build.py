"""Writes .tflite files with LiteRT's own schema, independently of the reader's."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def filled(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


class Sketch:
    """Tensors go by their names. Each call of `graph` ends one subgraph."""

    def __init__(self):
        self.model = filled(schema.ModelT, version=3, operatorCodes=[], subgraphs=[])
        self.model.buffers = [schema.BufferT()]
        self.tensors, self.operators = {}, []

    def tensor(self, name, shape, dtype="float32", **fields):
        code = getattr(schema.TensorType, dtype.upper())
        self.tensors[name] = filled(schema.TensorT, name=name, shape=shape, type=code, **fields)
        return name

    def constant(self, name, values, shape=None, **fields):
        data = np.frombuffer(values.tobytes(), "uint8")
        self.model.buffers.append(filled(schema.BufferT, data=data))
        fields = {"dtype": values.dtype.name, "buffer": len(self.model.buffers) - 1, **fields}
        return self.tensor(name, shape or list(values.shape), **fields)

    def op(self, kind, inputs, outputs, options=None, custom=None, **fields):
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "customCode": kind}
        self.model.operatorCodes.append(filled(schema.OperatorCodeT, **codes))
        op = filled(schema.OperatorT, inputs=self.numbers(inputs), outputs=self.numbers(outputs))
        op.opcodeIndex = len(self.model.operatorCodes) - 1
        op.customOptions = custom and np.frombuffer(custom, "uint8")
        if hasattr(schema.BuiltinOptions, options or ""):
            op.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            op.builtinOptions = filled(getattr(schema, f"{options}T"), **fields)
        elif options:
            op.builtinOptions2Type = getattr(schema.BuiltinOptions2, options)
            op.builtinOptions2 = filled(getattr(schema, f"{options}T"), **fields)
        self.operators.append(op)

    def numbers(self, names):
        return [list(self.tensors).index(name) if name != "-" else -1 for name in names.split()]

    def graph(self, inputs, outputs):
        ports = {"inputs": self.numbers(inputs), "outputs": self.numbers(outputs)}
        parts = {"tensors": list(self.tensors.values()), "operators": self.operators}
        self.model.subgraphs.append(filled(schema.SubGraphT, **ports, **parts))
        self.tensors, self.operators = {}, []
        return self

    def dense(self, source, result, width=4):
        """Add a square product of width**2 MACs."""
        self.constant(f"{result}_w", np.eye(width, dtype="float32"))
        self.tensor(result, [1, width])
        self.op("FULLY_CONNECTED", f"{source} {result}_w -", result, "FullyConnectedOptions")

    def save(self, folder):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (folder / "m.tflite").write_bytes(builder.Output())
        return folder / "m.tflite"


def convolutions(folder):
    """A strided convolution with float16 weights and ReLU6, then a depthwise one.

    They have 4x4x6x27 and 2x2x12x9 MACs, and 162 + 6 and 108 + 12 parameters.
    """
    net = Sketch()
    net.tensor("x", [1, 8, 8, 3])
    net.constant("half", np.arange(162, dtype="float16").reshape(6, 3, 3, 3))
    net.op("DEQUANTIZE", "half", net.tensor("w", [6, 3, 3, 3]))
    net.constant("b", np.zeros(6, "float32"))
    strides = {"strideH": 2, "strideW": 2, "fusedActivationFunction": 3}
    net.op("CONV_2D", "x w b", net.tensor("stem", [1, 4, 4, 6]), "Conv2DOptions", **strides)
    net.constant("w2", np.ones((1, 3, 3, 12), "float32"))
    net.constant("b2", np.zeros(12, "float32"))
    net.tensor("y", [1, 2, 2, 12])
    valid = {"strideH": 1, "strideW": 1, "padding": 1, "depthMultiplier": 2}
    net.op("DEPTHWISE_CONV_2D", "stem w2 b2", "y", "DepthwiseConv2DOptions", **valid)
    return net.graph("x", "y").save(folder)


def loop(folder, counted=True):
    """Five trips of a product of 16 MACs, or as many as the input `n` says."""
    net = Sketch()
    net.tensor("x", [1, 4])
    net.constant("zero", np.int32(0))
    net.constant("n", np.int32(5)) if counted else net.tensor("n", [], "int32")
    results = [net.tensor(name, [], "int32") for name in ("last", "limit")]
    results.append(net.tensor("y", [1, 4]))
    subgraphs = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    net.op("WHILE", "zero n x", " ".join(results), "WhileOptions", **subgraphs)
    net.graph("x" if counted else "x n", "y")
    for is_body in (False, True):
        net.tensor("i", [], "int32"), net.tensor("n", [], "int32"), net.tensor("s", [1, 4])
        if is_body:
            net.constant("one", np.int32(1))
            net.op("ADD", "i one", net.tensor("next", [], "int32"), "AddOptions")
            net.dense("s", "t")
        else:
            net.op("LESS", "i n", net.tensor("go", [], "bool"))
        net.graph("i n s", "next n t" if is_body else "go")
    return net.save(folder)
