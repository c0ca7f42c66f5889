"""Options: `inputs` and `outputs` give each blob's batch axis; `fp16` allows 16 bits.

`keep_blobs` is needed where `outputs` names inner blobs.
"""

from __future__ import annotations

from time import perf_counter_ns
from typing import TYPE_CHECKING

import ncnn
import numpy as np

from . import Arrays, Json, Spec

if TYPE_CHECKING:
    from . import Array


_RAW = 1  # extract a blob as it is stored, without unpacking or widening it
_BATCHES = hasattr(ncnn.Mat, "batch")
_CPU_TYPE = 3
_SOFTWARE_GPU = "This Vulkan device is software on the CPU, so its time says nothing about a GPU."
_STORED_ONLY = "The weights are float16, but ncnn computes in float32 on this CPU."
_HELD_BACK = (
    "ncnn was held to float32. Its default on this CPU is float16: add --fp16 to time that."
)


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._fp16 = bool(spec.options.get("fp16"))
        self._light = not spec.options.get("keep_blobs")
        self._net = net = ncnn.Net()
        self._gpu = _find_gpu(spec.options) if spec.options.get("provider") else None
        net.opt.use_vulkan_compute = self._gpu is not None
        if self._gpu is not None:
            net.set_vulkan_device(self._gpu)
        # By default ncnn rounds to 16 bits where it can, on x86 too. Here that has to be asked for.
        net.opt.use_fp16_storage = net.opt.use_fp16_packed = self._fp16
        net.opt.use_fp16_arithmetic = self._fp16
        net.opt.use_bf16_storage = False
        if spec.threads:
            net.opt.num_threads = spec.threads
        weights = spec.files[1] if spec.files[1:] else ncnn.DataReaderFromEmpty()
        if net.load_param(spec.files[0]):
            raise RuntimeError("ncnn can't load the .param file: it may have a layer of its own.")
        if net.load_model(weights):
            raise RuntimeError("ncnn can't load the weights: the .bin does not fit the .param.")
        self._axes = spec.options["inputs"]
        self._inputs = self._to_mats(spec.feeds)
        self._outputs = spec.options.get("outputs") or dict.fromkeys(net.output_names(), 0)

    def _to_mats(self, feeds: Arrays) -> dict[str, ncnn.Mat]:
        arrays, axes = list(feeds.values()), self._axes
        return {name: _mat(arrays[index], axes[name]) for index, name in enumerate(axes)}

    def _extractor(self, light: bool) -> ncnn.Extractor:
        extractor = self._net.create_extractor()
        extractor.set_light_mode(light)
        for name, mat in self._inputs.items():
            extractor.input(name, mat)
        return extractor

    def run(self) -> list[ncnn.Mat]:
        extractor = self._extractor(self._light)
        return [_extract(extractor, name) for name in self._outputs]

    def infer(self, feeds: Arrays) -> Arrays:
        self._inputs = self._to_mats(feeds)
        results = zip(self._outputs.items(), self.run())
        return {name: _array(mat, axis) for (name, axis), mat in results}

    def trace(self, runs: int) -> list[Json]:
        """Time each layer. With all blobs kept and asked for in order, a request runs one."""
        names = [blob.name for blob in self._net.blobs()]
        layers = [one for one in self._net.layers() if one.type != "Input" and one.tops]
        rows: list[Json] = [{"blob": names[one.tops[0]], "times": []} for one in layers]
        if self._gpu is not None:
            for row, layer in zip(rows, layers):
                row["delegated"] = self._net.opt.use_vulkan_compute and layer.support_vulkan
        for _ in range(runs + 1):
            extractor = self._extractor(light=False)
            for row in rows:
                start = perf_counter_ns()
                mat = _extract(extractor, row["blob"], _RAW)
                row["times"].append((perf_counter_ns() - start) / 1000)
                row["elements"] = _elements(mat)
                del mat
        return [{**row, "times": row["times"][1:]} for row in rows]

    def facts(self) -> Json:
        facts: Json = {
            "threads": self._net.opt.num_threads,
            "environment": {"ncnn": ncnn.__version__},
        }
        has_fp16 = ncnn.cpu_support_arm_asimdhp()
        if self._gpu is not None:
            gpu = ncnn.get_gpu_info(self._gpu)
            facts["environment"]["gpu"] = gpu.device_name()
            facts["notes"] = [_SOFTWARE_GPU] if gpu.type() == _CPU_TYPE else []
        elif self._fp16 and not has_fp16:
            facts["notes"] = [_STORED_ONLY]
        elif has_fp16 and not self._fp16:
            facts["notes"] = [_HELD_BACK]
        return facts


def _find_gpu(options: Json) -> int:
    """Return the number of the Vulkan device. Without one, ncnn would silently use the CPU."""
    settings = dict(options["provider_options"])
    count = ncnn.get_gpu_count() if hasattr(ncnn, "get_gpu_count") else 0
    wanted = settings.pop("device", str(ncnn.get_default_gpu_index() if count else 0))
    if settings:
        raise RuntimeError(f"vulkan has no option {min(settings)}. Its only one is device=NUMBER.")
    if wanted not in map(str, range(count)):
        raise RuntimeError(
            f"ncnn finds {count} Vulkan devices, so it can't use device {wanted}. Install a Vulkan "
            "driver and a build of ncnn with Vulkan, or leave out --provider."
        )
    return int(wanted)


def _extract(extractor: ncnn.Extractor, name: str, form: int = 0) -> ncnn.Mat:
    status, mat = extractor.extract(name, form)
    if status:
        raise RuntimeError(f"ncnn failed with {status} on the blob {name}. Check the input shape.")
    return mat


def _mat(array: Array, axis: int | None) -> ncnn.Mat:
    """Copy an array into a 32-bit Mat. A Mat would not keep the array itself alive."""
    array = np.ascontiguousarray(array, np.int32 if array.dtype.kind == "i" else np.float32)
    if axis is None or array.shape[axis] == 1:
        return ncnn.Mat(array if axis is None else array.squeeze(axis)).clone()
    if not _BATCHES:
        raise RuntimeError("This ncnn runs no batches. Use a batch of 1, or upgrade ncnn.")
    return ncnn.Mat(array, batch_index=axis).clone()


def _array(mat: ncnn.Mat, axis: int | None) -> Array:
    batched = getattr(mat, "n", 1) > 1
    return np.array(mat.numpy(batch_index=axis or 0) if batched else mat)


def _elements(mat: ncnn.Mat) -> int:
    return int(mat.w * mat.h * mat.d * mat.c * mat.elempack * getattr(mat, "n", 1))
