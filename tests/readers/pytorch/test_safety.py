"""The user's process and model are safe from a call, and from several at once."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import layerscope
from tests.readers.pytorch.cases import Net


def _start_training():
    raise SystemError("training started")


@pytest.mark.parametrize(
    "train",
    [
        lambda self: _start_training(),
        lambda self, trainer=None, **settings: _start_training(),
        lambda self, resume=False: _start_training(),
        lambda self, mode="full": _start_training(),
        lambda self, mode=True, epochs=3: _start_training(),
        lambda self, *args, **kwargs: _start_training(),
    ],
)
def test_a_train_method_that_is_no_mode_switch_is_never_called(train):
    trainer = type("Trainer", (nn.Sequential,), {"train": train})(nn.Linear(4, 4), nn.Dropout())
    for net in (trainer, nn.Sequential(trainer)):
        totals = layerscope.summary(net, (1, 4)).totals
        assert (totals.macs, totals.flops) == (16, 2 * 16 + 4)  # no dropout, so in eval mode
        assert trainer.training and "train" not in vars(trainer)


def test_a_predictor_is_counted_as_its_network():
    class Predictor(nn.Module):
        __call__ = predict = train = lambda self, *args: _start_training()

    predictor = Predictor()
    predictor.model = nn.Linear(4, 4)
    assert layerscope.summary(predictor, (1, 4)).totals.macs == 16


def test_threads_that_count_at_once_get_the_right_counts():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3))
    before = sys.stdout, logging.root.manager.disable, sys.getrecursionlimit()
    sides = range(16, 40)
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda s: layerscope.summary(net, (1, 3, s, s)).totals.macs, sides))
    assert counts == [216 * (s - 2) ** 2 + 576 * (s - 4) ** 2 for s in sides]
    assert (sys.stdout, logging.root.manager.disable, sys.getrecursionlimit()) == before
    assert all(layer.training and "forward" not in vars(layer) for layer in net.modules())


def test_another_caller_of_the_model_is_not_counted():
    results = []

    def body(self, x):
        if threading.current_thread() is threading.main_thread():
            other = threading.Thread(target=lambda: results.append(self(torch.ones(9, 4))))
            other.start()
            other.join()
        return self.layer(x)

    net = Net(body, layer=nn.Linear(4, 4))
    assert layerscope.summary(net, args=(torch.ones(1, 4),)).totals.macs == 16
    assert torch.equal(results[0], net.layer(torch.ones(9, 4)))
