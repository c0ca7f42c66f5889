"""PyTorch's eager runtime."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._sessions.job import Runtime, deferred

RUNTIME = Runtime(
    name="torch",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".torch",
    native_formats=TORCH_FORMATS,
    package="torch",
    distributions=("torch",),
    extra="torch",
    cuda=True,
    kernels=deferred(__name__, "kernels.time_kernels"),
    write=deferred(__name__, "prepare.write"),
    exports_native=True,
    peak_probes={("GPU", dtype): dtype for dtype in ("float32", "float16", "bfloat16")},
)
