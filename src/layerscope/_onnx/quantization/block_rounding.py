"""Rounds 4-bit weights so that their errors cancel on the user's samples, as GPTQ does.

The scales and zero points stay those of the block quantiser, so the file is as small and as fast.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from layerscope._onnx.quantization import blocks
from layerscope._onnx.quantization.calibration import expose_value, open_local_session
from layerscope._onnx.quantization.operators import Match, branches_of, walk_branches
from layerscope._request import Array, Feeds

MAX_ROWS = 2048
"""The most input vectors, such as tokens, that are kept for one layer."""
_ROWS_A_SAMPLE = 512
_OWN_DAMPING, _MEAN_DAMPING = 0.1, 0.01  # against fitting the few samples too closely


def round_weights(model: ir.Model, samples: Sequence[Feeds], folder: Path) -> dict[str, Path]:
    """Write the packed weights of each layer that the samples reach. This changes `model`."""
    groups = blocks.group_by_weight(blocks.find_block_layers(model).values())
    inputs = _collect_inputs(model, [match for group in groups for match in group], samples, folder)
    files: dict[str, Path] = {}
    for number, group in enumerate(groups):
        if rows := [part for match in group for part in inputs[match.inputs[0]]]:
            path = folder / f"rounded-{number}.npy"
            np.save(path, round_matrix(blocks.weight_matrix(group[0]), np.concatenate(rows)))
            files |= {match.operator.name: path for match in group}
    return files


def _collect_inputs(
    model: ir.Model, matches: Sequence[Match], samples: Sequence[Feeds], folder: Path
) -> Mapping[ir.Value, list[Array]]:
    owners = {branch: node for node in walk_branches(model.graph) for branch in branches_of(node)}
    taps = {v: expose_value(v, owners) for v in dict.fromkeys(m.inputs[0] for m in matches)}
    session = open_local_session(model, folder / "rounding.onnx")
    found: dict[ir.Value, list[Array]] = defaultdict(list)
    for feeds in samples:
        wanted = [value for value in taps if sum(map(len, found[value])) < MAX_ROWS]
        arrays = session.run([taps[value].name for value in wanted], feeds) if wanted else []
        for value, array in zip(wanted, arrays, strict=True):
            if array.size and np.isfinite(array).all():
                rows = array.reshape(-1, array.shape[-1])
                found[value].append(rows[:: -(-len(rows) // _ROWS_A_SAMPLE)].copy())
    return found


def round_matrix(weights: Array, rows: Array) -> Array:
    """Return the packed 4-bit form of (inputs, outputs) that changes `rows @ weights` least.

    The inputs are rounded in turn, the strongest first. Each makes up for the errors so far.
    """
    packed, scales, zero_points = blocks.pack_weights(weights, 4)
    scales, zeros = np.ascontiguousarray(scales.T), _unpack(zero_points).T.astype(np.float32)
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    order = np.argsort(-np.einsum("ij,ij->j", rows, rows))
    feedback = _factorize(rows[:, order])
    errors, codes = np.empty(weights.shape, np.float32), _unpack(packed.reshape(len(packed), -1)).T
    codes = np.ascontiguousarray(codes)
    for start in range(0, len(order), blocks.BLOCK_SIZE):
        turn = order[start : start + blocks.BLOCK_SIZE]
        originals = weights[turn]
        targets = originals + feedback[:start, start : start + len(turn)].T @ errors[:start]
        for step, row in enumerate(turn):
            place, block = start + step, row // blocks.BLOCK_SIZE
            target = targets[step] + feedback[start:place, place] @ errors[start:place]
            code = np.clip(np.rint(target * inverses[block]) + zeros[block], 0, 15)
            codes[row], errors[place] = (
                code,
                originals[step] - (code - zeros[block]) * scales[block],
            )
    result: Array = (codes[::2] | codes[1::2] << 4).T.reshape(packed.shape)
    return result


def _factorize(rows: Array) -> Array:
    """Return U, upper with ones on its diagonal, for which the inputs' covariance is U D U'."""
    covariance = (rows.T @ rows).astype(np.float64)
    power = covariance.diagonal()
    covariance += np.diag(_OWN_DAMPING * power + _MEAN_DAMPING * (power.mean() or 1))
    upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    factor: Array = (upper / upper.diagonal()).astype(np.float32)
    return factor


def _unpack(pairs: Array) -> Array:
    """Each byte holds two values, the first in its lower half."""
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
