"""Gets a model that generates ready for a runtime: a job whose run is the greedy loop."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from layerscope import _readers, _runtimes
from layerscope._base.errors import LayerscopeError
from layerscope._base.silence import silence
from layerscope._readers.generative import Generator
from layerscope._readers.generative.files import DecoderFiles
from layerscope._readers.generative.generator import decoder_prompt
from layerscope._records import Generation, Phase
from layerscope._request import Feeds, Loaded, Source, Target
from layerscope._request.lengths import Lengths
from layerscope._sessions.job import Job
from layerscope._worker.generators.onnx_decoder import is_own_cache, present_name

Timed = Literal["generation", "step"]


class Prepared(NamedTuple):
    """A generator on a target. `runs` is what the runtime gets, which may be an export."""

    source: Generator
    runs: Generator
    job: Job

    def make_job(self, lengths: Lengths, timed: Timed = "generation") -> Job:
        """Return a job of which each timed run is a whole generation, or one decoding step."""
        assert timed == "generation" or lengths.new_tokens > 1
        feeds = self.source.make_feeds(lengths)
        settings = {**self.job.options["generate"], "new_tokens": lengths.new_tokens}
        return replace(
            self.job.with_options(generate={**settings, "timed": timed}),
            feeds=feeds,
            batch=len(decoder_prompt(feeds)),
            generation=Generation(self.source.count_prompt(feeds), lengths.new_tokens),
        )

    def make_phase_job(self, loaded: Loaded, folder: Path) -> Job:
        """Return a job that repeats one of `runs.load_phases`, set up as in the loop."""
        if loaded.module is not None:
            return replace(self.job, loaded=loaded)
        job = _runtimes.prepare(loaded, self.job.target, folder)
        switches = {name: bool(a.all()) for name, a in job.feeds.items() if a.dtype == bool}
        job = job.with_options(resizable=True, switches=switches)
        if not self.job.options["shared_cache"]:
            return job
        cache = [name for name in job.feeds if is_own_cache(name)]
        room = [(0, 0), (0, 0), (0, job.feeds["input_ids"].shape[1] if cache else 0), (0, 0)]
        buffers = {name: np.pad(job.feeds[name], room) for name in cache}
        job = replace(job, feeds={**job.feeds, **buffers})
        return job.with_options(aliases={present_name(name): name for name in cache})


def prepare_generator(
    generator: Generator, target: Target, folder: Path, timeout: float | None = None
) -> Prepared:
    """Convert the model if need be. The result makes a job for any lengths."""
    loaded = generator.loaded
    target = replace(target, runtime=target.runtime or _runtimes.own_runtime(loaded))
    runtime = _runtimes.RUNTIMES[_runtimes.check_name(target.runtime)]
    if not runtime.generator:
        able = ", ".join(name for name, other in _runtimes.RUNTIMES.items() if other.generator)
        raise LayerscopeError(f"{runtime.name} is not run with --prompt or --generate. Use {able}.")
    if target.runner or (target.device.startswith("adb") and not target.python):
        raise LayerscopeError(
            "Generating needs Python on the device, and no runner can do it. Use --device "
            "ssh:HOST, or name the device's interpreter with --python."
        )
    _runtimes.check_target(runtime, loaded, target)
    if "onnx" not in runtime.formats:
        return Prepared(generator, generator, _prepare_module(generator, target, folder))
    runs, notes = (generator, ()) if loaded.format == "onnx" else _export(generator, folder)
    job = _prepare_files(runs, generator.make_feeds(Lengths(None, 1)), target, folder, timeout)
    converted = job.converted or runs is not generator
    job = replace(job, loaded=loaded, converted=converted, notes=(*job.notes, *notes))
    return Prepared(generator, runs, job)


def _prepare_module(generator: Generator, target: Target, folder: Path) -> Job:
    """A board gets the weights and the config, and builds the model with its own transformers."""
    loaded = generator.loaded
    here = replace(target, device="cpu") if target.is_remote else target
    job = _runtimes.prepare(loaded, here, folder).with_options(generate={})
    if not target.is_remote:
        return job
    saved = Path(tempfile.mkdtemp(dir=folder))
    with silence():
        loaded.module.save_pretrained(saved)
    return replace(job, target=target, live=None, files=tuple(sorted(saved.iterdir())))


def _export(generator: Generator, folder: Path) -> tuple[Generator, tuple[str, ...]]:
    from layerscope._convert.generative import export_generative
    from layerscope._readers.generative.onnx import OnnxGenerator

    parts = export_generative(generator.loaded, folder)
    loaded = _readers.load(Source(parts.encoder or parts.decoder), run=True)
    files = DecoderFiles(parts.decoder, parts.encoder)
    return OnnxGenerator(replace(loaded, name=generator.loaded.name), files), tuple(parts.notes)


def _prepare_files(
    generator: Generator, feeds: Feeds, target: Target, folder: Path, timeout: float | None
) -> Job:
    """Prepare each file as an ordinary job, which applies the precision and the provider."""
    from layerscope._readers.generative.onnx import can_share_cache, describe_ports

    phases = generator.load_phases(feeds, decoder_prompt(feeds).shape[1])
    if phases["prefill"].path == phases["decode"].path:
        del phases["prefill"]
    jobs: dict[Phase, Job] = {
        phase: _runtimes.prepare(loaded, target, folder, timeout)
        for phase, loaded in phases.items()
    }
    ports = {phase: describe_ports(job.files[0]) for phase, job in jobs.items()}
    step = jobs.pop("decode")
    is_shared = step.runtime.shares_cache and "prefill" not in jobs
    return replace(
        step.with_options(
            generate={"ports": ports}, shared_cache=is_shared and can_share_cache(step.files[0])
        ),
        parts={phase: job.files for phase, job in jobs.items()},
    )
