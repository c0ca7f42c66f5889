"""Stands in for rknn.api: the toolkit's signatures, its formats, and no NPU and no adb.

The "built" file is the ONNX file, which ONNX Runtime runs. Calls are logged to $STAND_IN_LOG.
"""

import json
import os
import shutil

import numpy as np
import onnx
import onnxruntime

SERIAL = "board7"
ROWS = [
    ("InputOperator", "CPU", "0/0/0", 5, "InputOperator:x"),
    ("Conv", "NPU", "100/2304/2304", 120, "Conv:/stem/Conv"),
    ("Erf", "CPU", "0/0/0", 870, "Erf:/act/Erf"),
    ("Reshape", "CPU", "0/0/0", 1, "Reshape:y_rs"),
    ("OutputOperator", "CPU", "0/0/0", 14, "OutputOperator:y"),
]


def log(**fields):
    with open(os.environ["STAND_IN_LOG"], "a") as file:
        print(json.dumps(fields), file=file)


def print_table(timed):
    header = "ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total)"
    print(header, "Time(us)" * timed, "RW(KB) FullName")
    for number, (op, unit, cycles, spent, name) in enumerate(ROWS, int(timed)):
        figures = (cycles, spent if timed else "", 8)
        print(number, op, "FLOAT16", unit, "(1,3,16,16)", "(1,16,16,16)", *figures, name, sep="  ")


class RKNN:
    def __init__(self, verbose=False, verbose_file=None):
        self.verbose = verbose

    def config(self, target_platform=None):
        log(chip=target_platform)
        self.chip = target_platform
        if target_platform == "rk9999":
            raise ValueError("Invalid target_platform 'rk9999'!")

    def load_onnx(self, model, inputs=None, input_size_list=None):
        opset = onnx.load(model).opset_import[0].version
        if opset > 19:
            raise ValueError(f"Unsupport onnx opset {opset}, need <= 19!")
        self.model = model
        return 0

    def build(self, do_quantization=True, dataset=None):
        if self.chip == "rv1106" and not do_quantization:
            raise ValueError("Current target_platform(rv1106) not support do_quantization = False!")
        open("check0_base_optimize.onnx", "w").close()
        if do_quantization:
            log(samples=[float(np.load(line).mean()) for line in open(dataset).read().split()])  # noqa: SIM115
        if self.verbose:
            print_table(timed=False)
        return 0

    def export_rknn(self, export_path):
        shutil.copy(self.model, export_path)
        return 0

    def load_rknn(self, path):
        self.model = path
        return 0

    def init_runtime(self, target=None, device_id=None, perf_debug=False):
        assert not (perf_debug and target == "rv1106")
        self.target, self.perf_debug = target, perf_debug
        log(target=target, device_id=device_id)
        return 0 if device_id in (None, SERIAL) else -1

    def inference(self, inputs, data_format=None):
        assert data_format == ["nchw"]
        return onnxruntime.InferenceSession(self.model).run(None, {"x": inputs[0]})

    def eval_perf(self, is_print=True, fix_freq=True):
        assert self.target and not fix_freq
        if self.perf_debug:
            print_table(timed=True)
            print("Total Operator Elapsed Per Frame Time(us): 1010")
        else:
            print("Total Time(us): 800\nFPS: 1250.00")

    def release(self):
        pass
