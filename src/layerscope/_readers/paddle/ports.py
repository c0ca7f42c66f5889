"""Binds the user's inputs to those that a Paddle model declares."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerscope._request import Port, Source
from layerscope._request.binding import Binding, bind_inputs


def bind(ports: Sequence[Port], source: Source) -> Binding:
    """Bind the inputs. PaddleDetection's models also get the image's real size and scale."""
    binding = bind_inputs(ports, source, resizable=True)
    image = next((spec.shape for spec in binding.specs.values() if len(spec.shape) == 4), None)
    facts = {"scale_factor": (1, 1), "im_shape": image[2:], "im_size": image[2:]} if image else {}
    for name, spec in binding.specs.items():
        if name in facts and spec.data is None and spec.shape[1:] == (2,):
            binding.specs[name] = replace(spec, data=np.tile(facts[name], (spec.shape[0], 1)))
    return binding
