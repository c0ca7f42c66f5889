import os
import time
from contextlib import closing

import numpy as np
import pytest

from layerscope._base.child import Child, WorkerError
from layerscope._base.errors import RunError
from layerscope._worker import messages


def test_a_child_outlives_an_exception_and_is_replaced_after_a_crash_or_a_hang():
    with closing(Child(60)) as child:
        first = child.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            child.call(int, "x")
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(RunError, match="crashed with SIGABRT"):
            child.call(os.abort)
        child.timeout = 0.2
        with pytest.raises(RunError, match=r"Timed out after 0\.2 s"):
            child.call(time.sleep, 60)
        child.timeout = 60
        assert child.call(divmod, 7, 2) == (3, 1)


def test_messages_carry_arrays_text_and_maps_through_changed_line_ends():
    arrays = [np.arange(6).reshape(2, 3).T, np.array(True), np.zeros((0, 2)), np.array(["é\t", ""])]
    line = messages.encode({"arrays": arrays, "map": {3: 0.5}, "@bytes": b"\n\0"})
    found = messages.decode(line.replace(b"\n", b"\r\n"))
    assert (found["map"], found["@bytes"]) == ({3: 0.5}, b"\n\0")
    for actual, expected in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
