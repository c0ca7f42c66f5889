"""Small Paddle models. `python -m tests.readers.paddle.nets FOLDER [NAME...]` saves them."""

import multiprocessing
import sys

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import ops


class Residual(nn.Layer):
    def __init__(self, cin, cout, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2D(cin, cout, 3, stride, 1)
        self.bn1 = nn.BatchNorm2D(cout)
        self.act = nn.ReLU()
        self.conv2 = nn.Conv2D(cout, cout, 3, 1, 1)
        self.bn2 = nn.BatchNorm2D(cout)
        self.skip = nn.Conv2D(cin, cout, 1, stride) if cin != cout else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        return F.relu(y + (x if self.skip is None else self.skip(x)))


class Stage(nn.Layer):
    def __init__(self, cin, cout, stride):
        super().__init__()
        self.units = nn.LayerList([Residual(cin, cout, stride), Residual(cout, cout)])

    def forward(self, x):
        for unit in self.units:
            x = unit(x)
        return x


class ResNet(nn.Layer):
    """At 1x1x28x28: 678,794 parameters, 1,664 running statistics and 16,229,888 MACs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2D(1, 64, 7, 2, 3), nn.BatchNorm2D(64), nn.ReLU(), nn.MaxPool2D(3, 2, 1)
        )
        self.body = nn.Sequential(Stage(64, 64, 1), Stage(64, 128, 2))
        self.pool = nn.AdaptiveAvgPool2D(1)
        self.fc = nn.Linear(128, 10)
        self.softmax = nn.Softmax()

    def forward(self, x):
        return self.softmax(self.fc(paddle.flatten(self.pool(self.body(self.stem(x))), 1)))


class Windows(nn.Layer):
    """Every way of padding, striding and resizing."""

    def __init__(self):
        super().__init__()
        self.steps = nn.LayerList(
            [
                nn.Conv2D(4, 8, (3, 5), 2, "SAME"),
                nn.Conv2D(4, 8, 3, padding=[0, 1, 2, 3], dilation=2, groups=2),
                nn.Conv2D(4, 4, 3, padding="VALID", groups=4, bias_attr=False),
                nn.Conv2D(4, 4, 3, padding=1, padding_mode="reflect"),
                nn.Conv2DTranspose(4, 6, 3, 2, 1, output_padding=1, groups=2),
                nn.Conv2DTranspose(4, 6, 4, 2, "SAME"),
                nn.MaxPool2D(3, 2, ceil_mode=True),
                nn.AvgPool2D(2, 3, 1),
                nn.AdaptiveMaxPool2D(3),
                nn.AdaptiveAvgPool2D((1, 5)),
                nn.Upsample(scale_factor=1.5, mode="bilinear"),
                nn.Upsample((7, 9), mode="bicubic"),
                nn.PixelShuffle(2),
                nn.Pad2D([1, 2, 3, 4]),
                nn.Unfold(3, paddings=[1, 0, 2, 1], strides=2),
                nn.GroupNorm(2, 4),
                nn.InstanceNorm2D(4),
                nn.PReLU(4),
                nn.Maxout(2),
                nn.Dropout(0.5, mode="downscale_in_infer"),
            ]
        )
        self.last = nn.Conv2D(4, 2, 3, data_format="NHWC")
        self.line = nn.Conv1D(4, 2, 3, 2)
        self.cube = nn.Conv3D(1, 2, (2, 3, 3), dilation=(1, 2, 1))

    def forward(self, x):
        results = [self.last(x.transpose([0, 2, 3, 1])), self.line(x.flatten(2))]
        results.append(self.cube(x.unsqueeze(1)))
        for step in self.steps:
            results.append(step(x))
        return results


class Moves(nn.Layer):
    """Sizes that the program computes for itself."""

    def forward(self, x):
        size = paddle.shape(x)
        batch, height, width = size[0], size[2], size[3]
        left, right = paddle.split(x, [1, -1], axis=1)
        rows, columns = paddle.meshgrid(paddle.arange(height), paddle.arange(width))
        flat = x.reshape([batch, 4, height * width])
        grid = paddle.stack([rows, columns], -1).astype("float32").unsqueeze(0)
        return [
            F.interpolate(x[:, :, ::2, 1:-1], size=[height // 2, width + 1]),
            paddle.concat([left, right, x], 1).mean([2, 3]),
            paddle.tile(left, [1, 2, 1, 3]).squeeze(1).max(-1, keepdim=True),
            paddle.expand(left, [batch, 3, height, width]) * 2 + 1,
            paddle.topk(flat, 3)[1],
            paddle.argsort(flat, -1),
            paddle.argmax(flat, 1),
            paddle.gather(flat, paddle.to_tensor([0, 2]), 2),
            paddle.einsum("bci,bdi->bcd", flat, flat),
            paddle.matmul(flat, flat, transpose_x=True),
            F.grid_sample(x, grid.tile([batch, 1, 1, 1])),
            paddle.where(x > 0, x, paddle.zeros_like(x)).cumsum(1),
            paddle.unstack(x, 1)[3].clip(0, 6),
            paddle.roll(x, 1, 2).flip([3]),
            F.hardswish(x) + F.hardsigmoid(x) + F.gelu(x) + F.silu(x) + F.mish(x) + F.relu6(x),
        ]


class Reader(nn.Layer):
    """A text recogniser: convolutions, then a two-way LSTM along the width."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2D(3, 8, 3, 2, 1), nn.BatchNorm(8, "relu"), nn.AdaptiveAvgPool2D((1, 12))
        )
        self.lstm = nn.LSTM(8, 6, 2, direction="bidirect")
        self.gru = nn.GRU(12, 5)
        self.fc = nn.Linear(5, 11)

    def forward(self, x):
        steps = self.features(x).squeeze(2).transpose([0, 2, 1])
        return F.softmax(self.fc(self.gru(self.lstm(steps)[0])[0]))


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32), 2)

    def forward(self, tokens):
        return self.encoder(self.embedding(tokens))


class Loop(nn.Layer):
    """A trip for each step of the input, and a branch on its length."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 4)
        self.extra = nn.Linear(4, 4)

    def forward(self, x):
        if paddle.shape(x)[1] > 4:
            x = self.extra(x)
        results = []
        for place in range(paddle.shape(x)[1]):
            results.append(self.step(x[:, place]))
        return paddle.stack(results, 1)


class Steered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            x = self.fc(x)
        while x.sum() < 5:
            x = self.fc(x)
        return x


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2D(3, 2 * (5 + 3), 8, 8)
        self.offsets = nn.Conv2D(3, 18, 3, padding=1)
        self.deformed = ops.DeformConv2D(3, 4, 3, padding=1)

    def forward(self, image):
        sizes = paddle.full([paddle.shape(image)[0], 2], 32, "int32")
        features = self.head(image)
        boxes, scores = ops.yolo_box(features, sizes, [4, 6, 8, 12], 3, 0.0, 8)
        priors, _ = ops.prior_box(features, image, [4.0], [8.0], [2.0], flip=True)
        counts = paddle.full([paddle.shape(image)[0]], 2, "int32")
        regions = ops.roi_align(image, boxes[:, :2].reshape([-1, 4]), counts, 3)
        kept = ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), 0.0, 0.0, 20, 5, False, 2.0, -1)
        return kept[0], priors, regions, self.deformed(image, self.offsets(image))


def marked():
    """Weights with known statistics; the last is frozen and holds a NaN."""
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, bias_attr=False))
    net[0].weight.set_value(paddle.to_tensor([[-2.0, 0], [0, 6]]))
    net[1].weight.set_value(paddle.to_tensor([[float("nan")], [1.0]]))
    net[1].weight.stop_gradient = True
    return net


FREE = None
SAVED = {
    "resnet": (ResNet, [FREE, 1, 28, 28], "float32"),
    "windows": (Windows, [FREE, 4, FREE, FREE], "float32"),
    "moves": (Moves, [FREE, 4, FREE, FREE], "float32"),
    "reader": (Reader, [FREE, 3, 16, FREE], "float32"),
    "encoder": (Encoder, [FREE, FREE], "int64"),
    "loop": (Loop, [FREE, FREE, 4], "float32"),
    "steered": (Steered, [1, 4], "float32"),
    "marked": (marked, [FREE, 2], "float32"),
    "detector": (Detector, [FREE, 3, FREE, FREE], "float32"),
}


def save(name, folder):
    kind, dims, dtype = SAVED[name]
    net = kind()
    net.eval()
    paddle.jit.save(net, f"{folder}/{name}", [paddle.static.InputSpec(dims, dtype, "x")])


if __name__ == "__main__":
    for name in sys.argv[2:] or SAVED:  # Paddle 3.3 may crash if one process saves them all
        child = multiprocessing.get_context("fork").Process(target=save, args=(name, sys.argv[1]))
        child.start()
        child.join()
        assert child.exitcode == 0, name
