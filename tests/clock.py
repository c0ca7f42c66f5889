"""A fake clock with the noise of a real one."""

import numpy as np

from layerscope._records import Latency, Run

ROUNDS, EACH = 20, 5


def fake_run(random, time_us, name="m", process=0.01, rounds=0.02, drift=1.0):
    """One process: an offset of its own, noise by round and by run, and a rare long stall."""
    if isinstance(time_us, str):
        return Run(name, "onnxruntime", error=time_us)
    by_round = np.exp(random.normal(0, process) + random.normal(0, rounds, ROUNDS)) * drift
    samples = np.repeat(time_us * by_round, EACH) * np.exp(random.normal(0, 0.02, ROUNDS * EACH))
    samples = tuple((samples * np.where(random.random(samples.size) < 0.03, 4, 1)).tolist())
    return Run(
        name,
        "onnxruntime",
        "cpu",
        1,
        latency_us=Latency.of(samples),
        samples_us=samples,
        round_sizes=(EACH,) * ROUNDS,
    )
