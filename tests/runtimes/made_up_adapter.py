"""A runtime that knows only Relu."""

import numpy as np


class Adapter:
    def __init__(self, spec):
        self._feeds = spec.feeds

    def run(self):
        return self.infer(self._feeds)

    def infer(self, feeds):
        return {"y": np.maximum(feeds["x"], 0)}

    def trace(self, runs):
        return [{"node": "relu0", "time_us": 4.0}]

    def facts(self):
        return {"threads": 1, "environment": {"made-up": "1.0"}}
