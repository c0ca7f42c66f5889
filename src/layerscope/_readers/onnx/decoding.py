"""The cost of generating one token, for a decoder whose file has ports for its key-value cache."""

from layerscope._base.errors import LayerscopeError
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.resolve import input_values
from layerscope._readers.onnx.walk import Walk
from layerscope._request import InputSpec, Source


def next_token(walk: Walk) -> tuple[int, Walk] | None:
    """The tokens in the cache that `walk` leaves, and a walk of one more token that reads it.

    None unless the file takes such a step and all of its shapes follow without an assumption.
    """
    past = [value for value in walk.inputs if ports.CACHE_INPUT.match(value.name)]
    present = [value for value in walk.outputs if value.name.startswith("present")]
    tokens = [v for v in walk.inputs if v.name in ("input_ids", "inputs_embeds") and v.shape]
    lengths = {value.shape and value.shape[-2:][0] for value in present}
    if not tokens or len(past) != len(present) or len(lengths) != 1:
        return None
    context, shape = lengths.pop(), tokens[0].shape or ()
    if not context or len(shape) < 2 or context != shape[1] + (past[0].shape or (0,))[-2:][0]:
        return None
    specs = [InputSpec((shape[0], 1, *shape[2:]), tokens[0].name)]
    specs += [InputSpec(new.shape or (), old.name) for old, new in zip(past, present, strict=True)]
    try:
        binding = ports.bind(walk.program.model.graph, Source(None, tuple(specs)))
        _bind_position_ids(binding, shape[0])
        ports.require_sizes(binding)
        step = Walk(walk.program, input_values(binding))
    except LayerscopeError:
        return None
    exact = step.resolved and not any(note.assumed for note in step.notes)
    return (context, step) if exact else None


def _bind_position_ids(binding: ports.Binding, batch: int) -> None:
    """Give position_ids one position, even if its dimension has a symbol of its own."""
    for port in binding.open_ports():
        if port.name == "position_ids" and len(port.dims or ()) == 2:
            binding.settle(port, InputSpec((batch, 1)))
