"""ncnn, converted by pnnx."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Advice, Traits
from layerscope._sessions.job import Provider, Runtime, Tool, deferred

RUNTIME = Runtime(
    name="ncnn",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".ncnn",
    native_formats=("ncnn",),
    converts=("onnx", *TORCH_FORMATS),
    package="ncnn",
    distributions=("ncnn",),
    extra="ncnn",
    providers={"cpu": Provider("", splits=False), "vulkan": Provider("vulkan")},
    converter="pnnx",
    expose_taps=deferred(__name__, "taps.expose_taps"),
    kernels=deferred(__name__, "kernels.time_kernels"),
    paired_suffix=".param",
    tool=Tool(
        "benchncnn",
        "model.param",
        deferred(__name__, "program.build_flags"),
        prefers_float16=True,
        times_layers=True,
        note="benchncnn runs on zero weights, always after 8 warm-up runs.",
        silent="Check that it is recent enough to take param= and shape=.",
    ),
    traits=Traits(
        cpu_by_default=True,
        in_file_order=True,
        prints_no_total=True,
        advice=(
            Advice(
                "unfused-batchnorm",
                "Fold each into the weights of the convolution before it, with ncnnoptimize.",
            ),
        ),
    ),
)
