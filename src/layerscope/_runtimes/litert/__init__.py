"""LiteRT, which was called TensorFlow Lite."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Advice, Traits
from layerscope._sessions.job import Provider, Runtime, Tool, deferred

RUNTIME = Runtime(
    name="litert",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".litert",
    native_formats=("litert",),
    converts=TORCH_FORMATS,
    package="ai_edge_litert",
    distributions=("ai-edge-litert",),
    extra="litert",
    providers={
        "cpu": Provider("cpu", splits=False),
        **{name: Provider(name) for name in ("xnnpack", "gpu", "nnapi", "hexagon", "external")},
    },
    kernels=deferred(__name__, "kernels.time_kernels"),
    kernels_note="Each operator was timed alone, so nothing was fused and its data was in the "
    "cache. For LiteRT's own profile, give its benchmark_model program with --runner.",
    tool=Tool(
        "benchmark_model",
        "model.tflite",
        deferred(__name__, "program.build_flags"),
        times_layers=True,
        ignored_flags=r"Unconsumed cmdline flags:(.*)",
        note="benchmark_model makes its own random inputs, and counts memory from its own start.",
    ),
    traits=Traits(
        in_file_order=True, advice=(Advice("cpu-fallback", source="TensorFlow Lite GPU guide"),)
    ),
)
