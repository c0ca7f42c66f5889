from layerscope._cli import options as o
from layerscope._cli.command import argument, option, report_command

command = report_command(
    "bench",
    "Measure latency and memory of models and runtimes side by side.",
    argument("models", list[str], "MODEL...", "One or more models."),
    *o.LOADING,
    *o.DATA,
    *o.TARGETS,
    o.BATCHES,
    o.SIZES,
    o.PROMPTS,
    o.GENERATE,
    option("sample_rate", int, "HZ", "The rate of a model's sound, for its real-time factor."),
    *o.TIMING,
    o.BUDGET,
    o.CHIP,
    *o.LOWER_PRECISION,
    reads=["models"],
)
