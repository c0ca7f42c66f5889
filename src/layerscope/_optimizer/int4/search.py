"""Gives the weights 4 bits."""

from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.int8.layers import find_paths, match_layers
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import Result
from layerscope._optimizer.steps import Int4
from layerscope._optimizer.timing import Timer


def find_best_int4(
    store: CandidateStore,
    base: CandidateFile,
    options: OptimizeOptions,
    timer: Timer,
    meter: AccuracyMeter | None,
) -> Result:
    """Quantise `base`, whether or not that is faster. If that fails, `base` wins."""
    kept = match_layers(options.keep_float, find_paths(store.load(base)))
    made = store.derive(base, [Int4(keep_float=kept)])
    if not (made and made.passed):
        return Result(base)
    timer.race([made], store.original)
    return Result(base if timer.failed(made) else made)
