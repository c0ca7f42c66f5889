"""Makes the blobs inside an ncnn model readable. Each can be extracted by its name."""

from pathlib import Path

from layerscope._analysis.layer_errors.taps import Tap, Taps
from layerscope._readers.ncnn.param import read_layers
from layerscope._sessions.job import Job

_WEIGHTED = ("onvolution", "InnerProduct", "Gemm", "MatMul", "Attention", "LSTM", "GRU")


def expose_taps(job: Job, folder: Path) -> tuple[Job, Taps]:
    layers = read_layers(job.files[0])
    taps: dict[str, Tap] = {}
    sources: dict[str, tuple[str, ...]] = {}  # the taps behind each blob that is not a constant
    for layer in layers:
        fed = [sources[blob] for blob in layer.bottoms if blob in sources]
        parents = tuple({name: 0 for names in fed for name in names})
        if layer.type in ("Input", "Split"):
            sources |= dict.fromkeys(layer.tops if fed or not layer.bottoms else (), parents)
        elif fed:
            weighted = any(word in layer.type for word in _WEIGHTED)
            tap = Tap(
                layer.name, layer.type, parents, weighted, weighted and job.precision == "int8"
            )
            taps |= dict.fromkeys(layer.tops, tap)
            sources |= {blob: (blob,) for blob in layer.tops}
    read = {blob for layer in layers for blob in layer.bottoms}
    ends = {blob: 0 for layer in layers for blob in layer.tops if blob not in read}
    outputs = job.options.get("outputs") or ends
    inner = {blob: 0 for blob in taps if blob not in outputs}
    return job.with_options(outputs=outputs | inner, keep_blobs=True), taps
