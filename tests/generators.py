"""Tiny Hugging Face models that generate, built from a config."""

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
