"""An open model, wherever its worker runs."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from layerscope._base.child import Channel
from layerscope._base.errors import RunError
from layerscope._base.files import scratch_folder
from layerscope._request import Array, Feeds, Outputs
from layerscope._sessions.job import Job, RunFields, Trace
from layerscope._worker import messages

_QUEUED_SAMPLES = 4


class NoOutputsError(RunError):
    """What runs this model can't return its outputs."""


class Session:
    """Sends commands to a `Worker`. A subclass starts it, and says how files get there.

    Any method may raise LayerscopeError, and `close` must always be called.
    """

    channel: Channel

    def __init__(self, job: Job, timeout: float) -> None:
        self.job, self.timeout = job, timeout
        self.cleanup = ExitStack()
        self.folder = self.cleanup.enter_context(scratch_folder())

    def call(self, command: str, *arguments: object) -> Any:
        self.channel.send(command, *arguments)
        return self.receive()

    def receive(self) -> Any:
        return self.channel.receive()

    def upload(self, files: Sequence[Path]) -> list[str]:
        """Put files where the worker can read them, and return its paths for them."""
        return [os.path.abspath(file) for file in files]

    def download(self, path: str) -> Path:
        """Return a local copy of a file that the worker wrote."""
        return Path(path)

    def open(self) -> RunFields:
        """Load the model, and run it once."""
        job, target = self.job, self.job.target
        feeds, payload = messages.pack(dict(job.feeds))
        (self.folder / "inputs.bin").write_bytes(payload)
        request = {
            "adapter": job.runtime.generator if job.generation else job.runtime.adapter,
            "files": self.upload(job.files),
            "parts": {phase: self.upload(files)[0] for phase, files in job.parts.items()},
            "feeds": json.dumps(feeds),
            "payload": self.upload([self.folder / "inputs.bin"])[0],
            "device": "cpu" if target.is_remote else target.device,
            "threads": target.threads,
            "cores": target.core_numbers,
            "options": dict(job.options),
        }
        return dict(self.call("open", request))

    def warm_up(self, count: int | None) -> float:
        """Run `count` times, or until the time is steady. Return that time."""
        return float(self.call("warm_up", count))

    def sample(self, count: int, settle: bool) -> Sequence[float]:
        """Time `count` runs on the job's own input."""
        return list(self.call("sample", count, settle))

    def infer(self, feeds: Feeds | None = None) -> Outputs:
        """Run the model on `feeds`, or else on the timed input."""
        self._send_infer(feeds)
        return self._receive_outputs()

    def infer_each(self, samples: Iterable[Feeds]) -> Iterator[Outputs]:
        """Yield the outputs for each sample. The next samples are read while the model runs."""
        waiting = 0
        try:
            for feeds in samples:
                self._send_infer(feeds)
                waiting += 1
                if waiting == _QUEUED_SAMPLES:
                    waiting -= 1
                    yield self._receive_outputs()
            while waiting:
                waiting -= 1
                yield self._receive_outputs()
        finally:
            self.channel.skip_answers(waiting)

    def _send_infer(self, feeds: Feeds | None) -> None:
        self.channel.send("infer", None if feeds is None else dict(feeds))

    def _receive_outputs(self) -> Outputs:
        self.channel.restart_clock()  # the time limit is for one sample, however many there are
        return dict(self.receive())

    def generate(
        self, feeds: Feeds, count: int, forced: "Array | None" = None, logits: bool = False
    ) -> Outputs:
        """Generate `count` tokens. The job needs a `generation`."""
        return dict(self.call("generate", dict(feeds), count, forced, logits))

    def trace(self, runs: int) -> Trace:
        """Profile some runs. The job needs the option `profile`."""
        events, optimized = self.call("trace", runs)
        return Trace(runs, events=events, optimized=optimized and self.download(optimized))

    def finish(self) -> RunFields:
        """Return the facts of the runs so far, such as the peak memory."""
        return dict(self.call("finish"))

    def close(self) -> None:
        self.cleanup.close()
