"""The findings of a model that generates, on real graphs whose kernels get made-up times."""

from dataclasses import replace

import pytest
import torch

from layerscope import _readers
from layerscope._analysis.decoder_parts import classify_operators
from layerscope._analysis.findings import RunContext, collect_findings, generation
from layerscope._analysis.kernels import kernels_from_graph
from layerscope._readers.generative import load_generator
from layerscope._records import Generation, Run, Traits
from layerscope._request import Source
from layerscope._request.lengths import Lengths
from tests import generators


class Adapted(torch.nn.Module):
    """A layer with a LoRA adapter, computed as PEFT does."""

    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2.0


def read_phase(module, phase, **keywords):
    generator = load_generator(Source(module), run=True)
    loaded = generator.load_phases(generator.make_feeds(Lengths(8, 2)), 8)[phase]
    return _readers.read(replace(loaded, kwargs={**loaded.kwargs, **keywords}))


@pytest.fixture(scope="module")
def step():
    return read_phase(generators.llama(), "decode")


def find(graph, phase, slow, precision="float32"):
    """Return the findings by rule, where each kernel of the part `slow` takes 100 µs."""
    pairs = zip(kernels_from_graph(graph), classify_operators(graph), strict=True)
    kernels = tuple(replace(k, time_us=100 if part == slow else 0.01) for k, part in pairs)
    speed = Generation(8, 2, phase=phase)
    run = Run("m", "r", precision=precision, kernels=kernels, generation=speed)
    return {f.rule: f for f in collect_findings(RunContext(run, Traits(), 0, graph))}


def test_a_copied_cache_is_reported_once(step):
    found = find(step, "decode", "cache copies")
    assert list(found) == ["cache-copy"]
    assert "cache of 2.05 kB" in found["cache-copy"].message  # 2 blocks x 2 x 8 tokens x 16 x 4
    assert [step.ops[index].op for index in found["cache-copy"].kernels] == ["aten.cat"] * 4


def test_a_costly_head_is_reported(step):
    (finding,) = find(step, "decode", "output head").values()
    assert (finding.rule, finding.layers, finding.max_saving_us) == (
        "costly-head",
        ("lm_head",),
        100,
    )
    assert "vocabulary of 96 tokens" in finding.message


def test_only_a_head_that_scores_the_whole_prompt_is_wasteful():
    module = generators.llama()
    assert not find(read_phase(module, "prefill"), "prefill", "output head")
    found = find(read_phase(module, "prefill", logits_to_keep=0), "prefill", "output head")
    assert "all 8 tokens" in found["unused-logits"].message


def test_large_weights_are_worth_4_bits(step, monkeypatch):
    assert "int4" not in find(step, "decode", "feed-forward")
    monkeypatch.setattr(generation, "MIN_WEIGHT_BYTES", 0)
    finding = find(step, "decode", "feed-forward")["int4"]
    assert "reads 86.0 kB of float32" in finding.message  # 4 x (2 x (3,072 + 6,144) + 3,072)
    assert "--int4" in finding.command
    assert "int4" not in find(step, "decode", "feed-forward", "int4")
    assert "int4" not in find(step, "prefill", "feed-forward")


def test_lora_adapters_are_found_by_their_shape():
    module = generators.llama()
    for block in module.model.layers:
        block.self_attn.q_proj = Adapted(block.self_attn.q_proj)
        block.self_attn.o_proj = Adapted(block.self_attn.o_proj)
    module.model.layers[0].mlp.up_proj = Adapted(module.model.layers[0].mlp.up_proj, rank=32)
    graph = read_phase(module, "decode")
    assert "4 LoRA adapters" in find(graph, "decode", "LoRA adapters")["unmerged-lora"].message
    pairs = zip(graph.ops, classify_operators(graph), strict=True)
    parts = {op.path.partition("layers.1.")[2]: part for op, part in pairs if op.kind == "matmul"}
    assert parts["self_attn.o_proj.base"] == parts["self_attn.q_proj.base"] == "attention"
    assert parts["self_attn.o_proj.up"] == parts["self_attn.q_proj.down"] == "LoRA adapters"


def test_a_bottleneck_with_an_activation_is_no_adapter(step):
    assert "LoRA adapters" not in classify_operators(step)
    layer = Adapted(torch.nn.Linear(32, 32))
    layer.down = torch.nn.Sequential(layer.down, torch.nn.ReLU())
    graph = _readers.read(_readers.load(Source(layer, args=(torch.ones(1, 32),)), run=False))
    assert "LoRA adapters" not in classify_operators(graph)
