"""OpenVINO."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Traits
from layerscope._sessions.job import Provider, Runtime, deferred

RUNTIME = Runtime(
    name="openvino",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".openvino",
    generator="..generators.openvino",
    native_formats=("openvino",),
    converts=("onnx", *TORCH_FORMATS),
    package="openvino",
    distributions=("openvino",),
    extra="openvino",
    providers={name: Provider(name.upper(), splits=False) for name in ("cpu", "gpu", "npu")},
    expose_taps=deferred(__name__, "taps.expose_taps"),
    kernels=deferred(__name__, "kernels.time_kernels"),
    write=deferred(__name__, "prepare.write"),
    paired_suffix=".xml",
    peak_probes={("CPU", "bfloat16"): "float32"},  # it lowers the probe as it lowered the model
    traits=Traits(fast_int8=True),
)
