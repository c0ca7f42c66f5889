"""The command line of benchmark_model, in its classic form and in LiteRT 2's."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    """Its counts are only minima, unless the times beside them are 0."""
    flags = [f"--graph={call.model}", f"--num_runs={call.runs}", "--min_secs=0"]
    flags += ["--max_secs=1000000", f"--warmup_runs={call.warmup}", "--warmup_min_secs=0"]
    flags += [f"--num_threads={call.threads}", *_describe_inputs(call)]
    flags += _choose_delegate(call)
    if call.profile:
        is_litert_2 = "--enable_op_profiling" in call.ignored
        flags.append("--use_profiler=true" if is_litert_2 else "--enable_op_profiling=true")
    return flags


def _choose_delegate(call: Invocation) -> list[str]:
    """Turn on one delegate, and turn off XNNPACK, which would take what that one leaves."""
    if not (provider := call.job.options.get("provider")):
        return []
    options = dict(call.job.options["provider_options"])
    flags = [f"--use_xnnpack={str(provider == 'xnnpack').lower()}"]
    if provider == "external":
        flags.append(f"--external_delegate_path={options.pop('library', '')}")
        pairs = ";".join(f"{key}:{value}" for key, value in options.items())
        return flags + [f"--external_delegate_options={pairs}"] * bool(pairs)
    flags += [f"--use_{provider}=true"] * (provider not in ("cpu", "xnnpack"))
    flags += [f"--{key}={value}" for key, value in options.items()]
    if unknown := [name for flag in flags if (name := flag.partition("=")[0]) in call.ignored]:
        raise LayerscopeError(f"This benchmark_model has no {unknown[0]}. Use another build.")
    return flags


def _describe_inputs(call: Invocation) -> list[str]:
    """Give the sizes, and the range of integers: its own 0 to 99 may be invalid as indices.

    It takes the inputs by their order, and only warns of other names.
    """
    if call.job.is_resized and "--input_layer_shape" in call.ignored:
        raise LayerscopeError(
            "This benchmark_model can't change the input sizes, as LiteRT 2's has no "
            "--input_layer_shape. Leave --batch and --input out, or use TensorFlow Lite's program."
        )
    names, shapes, ranges = [], [], []
    for name, array in call.job.feeds.items():
        name = name.replace(",", "_")
        if array.dtype in ("int32", "int64") and array.size:
            name = name.replace(":", "_")
            ranges.append(f"{name},{array.min()},{array.max()}")
        names.append(name)
        shapes.append(",".join(map(str, array.shape or [1])))
    if not (call.job.is_resized or ranges):
        return []
    flags = [f"--input_layer_value_range={':'.join(ranges)}"] if ranges else []
    return [*flags, f"--input_layer={','.join(names)}", f"--input_layer_shape={':'.join(shapes)}"]
