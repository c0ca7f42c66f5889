"""PyTorch's eager runtime."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Advice, Traits
from layerscope._sessions.job import Runtime, deferred

RUNTIME = Runtime(
    name="torch",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".torch",
    generator="..generators.torch",
    native_formats=TORCH_FORMATS,
    package="torch",
    distributions=("torch",),
    extra="torch",
    cuda=True,
    kernels=deferred(__name__, "kernels.time_kernels"),
    write=deferred(__name__, "prepare.write"),
    exports_native=True,
    peak_probes={("GPU", dtype): dtype for dtype in ("float32", "float16", "bfloat16")},
    traits=Traits(
        eager=True,
        advice=(
            Advice(
                "unfused-batchnorm",
                "Fold each into the weights of the layer before it, with "
                "torch.nn.utils.fuse_conv_bn_eval or by exporting the model.",
            ),
        ),
    ),
)
