"""Engines and rewrites that go wrong on purpose. The child process imports them from here."""

import os
import signal
import time

import numpy as np
import onnx_ir as ir

from layerscope._onnx import storage


def crash(path):
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(path):
    time.sleep(600)


def complain(path):
    print("chatter")
    raise ValueError("no such pass")


def nudge_weights(path):
    model = storage.load(path)
    weight = model.graph.initializers["w"]
    weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(1.002), name="w")
    return model
