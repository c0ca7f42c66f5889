"""ONNX Runtime."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Traits
from layerscope._sessions.job import Provider, Runtime, Tool, deferred

RUNTIME = Runtime(
    name="onnxruntime",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".onnxruntime",
    generator="..generators.onnxruntime",
    shares_cache=True,
    native_formats=("onnx",),
    converts=TORCH_FORMATS,
    package="onnxruntime",
    distributions=("onnxruntime", "onnxruntime-gpu"),
    cuda=True,
    providers={
        "cpu": Provider("", splits=False),
        "xnnpack": Provider("Xnnpack", threads_option="intra_op_num_threads"),
        "nnapi": Provider("Nnapi"),
        "qnn": Provider("QNN"),
        "coreml": Provider("CoreML"),
        "directml": Provider("Dml"),
        "dml": Provider("Dml"),
        "tensorrt": Provider("Tensorrt"),
        "openvino": Provider("OpenVINO", threads_option="num_of_threads"),
    },
    kernels=deferred(__name__, "kernels.time_kernels"),
    write=deferred(__name__, "prepare.write"),
    tool=Tool(
        "onnxruntime_perf_test",
        deferred(__name__, "program.list_files"),
        deferred(__name__, "program.build_flags"),
        warms_up=False,
        times_layers=True,
    ),
    has_own_runner=True,
    peak_probes={
        ("CPU", "float32"): "float32",
        ("CPU", "int8"): "int8",
        ("GPU", "float32"): "float32",
        ("GPU", "float16"): "float16",
    },
    traits=Traits(slow_softplus=True, fast_int8=True),
)
