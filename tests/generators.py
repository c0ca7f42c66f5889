"""Tiny Hugging Face models that generate, built from a config, and a decoder as an ONNX file."""

import numpy as np
import onnx
import torch
import transformers

VOCABULARY = 96


def _build(cls, config):
    torch.manual_seed(0)
    return cls(config).eval()


def llama(**changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "initializer_range": 0.3,
    }
    return _build(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes | changes))


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        initializer_factor=3.0,
    )
    return _build(transformers.T5ForConditionalGeneration, config)


def whisper():
    """Its encoder reads 100 frames, which are one second of sound."""
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=40,
        init_std=0.3,
        begin_suppress_tokens=None,
        decoder_start_token_id=3,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 2),
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
    )
    return _build(transformers.WhisperForConditionalGeneration, config)


_FUSED = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (
    int64[batch, length] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, 16] "past_key_values.0.key",
    float[batch, 1, past, 16] "past_key_values.0.value"
) => (
    float[batch, length, 96] logits,
    float[batch, 1, total, 16] "present.0.key", float[batch, 1, total, 16] "present.0.value"
) <int64[1] axis = {1}, int64 one = {1}> {
    lengths = ReduceSum(attention_mask, axis)
    last = Sub(lengths, one)
    last32 = Cast<to = 6>(last)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    total32 = Cast<to = 6>(total)
    x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, input_ids, table_scales)
    normed = SimplifiedLayerNormalization(x, gain)
    qkv = com.microsoft.MatMulNBits<K = 32, N = 64, bits = 4, block_size = 32>(normed, w64, s64)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
        num_heads = 2, kv_num_heads = 1, do_rotary = 1
    >(qkv, "", "", "past_key_values.0.key", "past_key_values.0.value", last32, total32, cos, sin)
    out = com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32>(mixed, w32, s32)
    y = com.microsoft.SkipSimplifiedLayerNormalization(x, out, last_gain)
    logits = com.microsoft.MatMulNBits<K = 32, N = 96, bits = 4, block_size = 32>(y, w96, s96)
}
"""


def fused_decoder(folder):
    """One block of attention in ONNX Runtime's own 4-bit operators, as its model builder writes."""
    random = np.random.default_rng(0)
    angles = np.outer(np.arange(64), 0.5 ** np.arange(8))
    floats = {"cos": np.cos(angles), "sin": np.sin(angles), "table_scales": np.full((96, 1), 0.1)}
    floats |= {"gain": np.ones(32), "last_gain": random.random(32)}
    floats |= {f"s{rows}": 0.1 * random.random(rows) for rows in (32, 64, 96)}
    shapes = {f"w{rows}": (rows, 1, 16) for rows in (32, 64, 96)} | {"table": (96, 16)}
    arrays = {name: random.integers(0, 256, shape, np.uint8) for name, shape in shapes.items()}
    arrays |= {name: values.astype(np.float32) for name, values in floats.items()}
    model = onnx.parser.parse_model(_FUSED)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    onnx.save(model, folder / "fused.onnx")
    return folder / "fused.onnx"
