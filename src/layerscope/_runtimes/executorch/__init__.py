"""ExecuTorch with the XNNPACK delegate."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Traits
from layerscope._sessions.job import Runtime, Tool, deferred

RUNTIME = Runtime(
    name="executorch",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".executorch",
    native_formats=("executorch",),
    converts=TORCH_FORMATS,
    package="executorch",
    distributions=("executorch",),
    extra="executorch",
    kernels=deferred(__name__, "kernels.time_kernels"),
    tool=Tool(
        "executor_runner",
        "model.pte",
        deferred(__name__, "program.build_flags"),
        warms_up=False,
        note="executor_runner runs the sizes that the file declares, on inputs of ones.",
        silent="Build a recent one with -DEXECUTORCH_ENABLE_LOGGING=ON. For Android also add "
        "-DEXECUTORCH_PAL_DEFAULT=posix, or it prints only to logcat.",
    ),
    traits=Traits(portable_kernels=True, in_file_order=True),
)
