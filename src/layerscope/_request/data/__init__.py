"""Reads the user's data, and turns it into the inputs of a model.

`files`, `tables`, `arrays` and `streams` list the samples in each form of data. `images`, `text`
and `audio` turn one sample into arrays. `opening` puts the two together as a Dataset.
"""

from layerscope._request.data.options import DataOptions

__all__ = ["DataOptions"]
