"""Runs exported files as a user's own program would, with nothing of layerscope."""

import numpy as np
import onnxruntime


def open_file(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def call(session, given):
    """Take the inputs that the file wants from `given`. A cache that is missing is empty."""
    batch = len(next(iter(given.values())))
    feeds = {
        port.name: given[port.name]
        if port.name in given
        else np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
    }
    names = (port.name.replace("present", "past_key_values") for port in session.get_outputs())
    return dict(zip(names, session.run(None, feeds), strict=True))


def generate(path, inputs, count, start=None):
    """Return greedy tokens. `start` is the first token of a decoder that has an encoder."""
    decoder, state, chosen = open_file(path), {}, []
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if start is not None:
        state = call(open_file(path.with_suffix(".encoder.onnx")), inputs)
        state["encoder_attention_mask"] = mask
        tokens = np.full((len(state["last_hidden_state"]), 1), start)
    for _ in range(count):
        if start is None:
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
            state |= {"attention_mask": mask, "position_ids": positions}
            mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        state |= call(decoder, {**state, "input_ids": tokens})
        chosen.append(tokens := state["logits"][:, -1:].argmax(-1))
    return np.concatenate(chosen, 1)


def predict(path, lines):
    """Return the next token at each position of each row of `lines`."""
    positions = np.tile(np.arange(lines.shape[1]), (len(lines), 1))
    given = {"input_ids": lines, "attention_mask": np.ones_like(lines), "position_ids": positions}
    return call(open_file(path), given)["logits"].argmax(-1)
