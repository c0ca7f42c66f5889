"""Leaves a layer, and Paddle itself, as they were found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from layerscope._base.errors import LayerscopeError
from layerscope._base.lock import model_lock
from layerscope._base.silence import silence


@contextmanager
def evaluating(
    layer: paddle.nn.Layer, *, train: bool = False, gradients: bool = False
) -> Iterator[None]:
    """Run the layer quietly, in eval mode unless `train`, and as Python even under to_static.

    Its attributes, hooks and buffers and Paddle's random state are put back afterwards.
    `gradients` turns autograd on for everything but the parameters.
    """
    if not paddle.in_dynamic_mode():
        raise LayerscopeError(
            "Paddle is in static mode, in which a layer can't be run. "
            "Call paddle.disable_static() first, or give a saved inference model."
        )
    with ExitStack() as stack:
        stack.enter_context(model_lock)
        stack.enter_context(silence())
        stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        paddle.seed(0)  # so that random lengths are the same when counted and when timed
        translator = paddle.jit.dy2static.program_translator.ProgramTranslator()
        stack.callback(translator.enable, translator.enable_to_static)
        translator.enable(False)
        for sublayer in layer.sublayers(include_self=True):
            _restore_on_exit(sublayer, stack)
            # eval() is not called, as some layers override it to merge their weights.
            vars(sublayer)["training"] = train
        for parameter in layer.parameters() if gradients else ():
            stack.callback(setattr, parameter, "stop_gradient", parameter.stop_gradient)
            parameter.stop_gradient = True
        stack.enter_context(paddle.enable_grad() if gradients else paddle.no_grad())
        yield


def _restore_on_exit(layer: paddle.nn.Layer, stack: ExitStack) -> None:
    """Save a layer's state. Its containers are refilled later, because hooks refer to them."""
    attributes = vars(layer)
    for container in (attributes, *attributes.values()):
        if isinstance(container, dict | list | set):
            stack.callback(_refill, container, container.copy())
    # Kernels update running statistics and a quantiser's scales without saying so.
    frozen = [p for p in layer._parameters.values() if has_values(p) and p.stop_gradient]
    statistics = [p for p in frozen if p.ndim <= 1 or is_statistic(layer, p)]
    for tensor in (*statistics, *filter(has_values, layer._buffers.values())):
        keep_values(tensor, stack)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def keep_values(tensor: paddle.Tensor, stack: ExitStack) -> None:
    stack.callback(_restore_values, tensor, tensor.detach().clone())


def _restore_values(tensor: paddle.Tensor, before: paddle.Tensor) -> None:
    """Write only what has changed, so that a backward pass that is under way stays valid."""
    if tensor.shape != before.shape or tensor.numpy().tobytes() != before.numpy().tobytes():
        frozen = tensor.stop_gradient
        tensor.copy_(before, True)
        tensor.stop_gradient = frozen


def has_values(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor._is_initialized() and tensor.is_dense()


def is_statistic(layer: paddle.nn.Layer, parameter: paddle.Tensor) -> bool:
    """Whether a frozen parameter is a running statistic, which is counted as a buffer."""
    names = ("_mean", "_variance", "_scale", "_state", "_accum", "weight_u", "weight_v")
    return bool(parameter.stop_gradient) and any(
        layer._parameters.get(name) is parameter and (name[0] == "_" or len(parameter.shape) == 1)
        for name in names
    )
