"""The CIFAR ResNets and ShuffleNetV2 in PyTorch, with the parameter names of their checkpoints."""

import torch
from torch import nn
from torch.nn.functional import channel_shuffle, relu


class Pairs(nn.Module):
    """Holds `conv1` with `bn1` and so on, each given as (in, out, size, stride, groups)."""

    def __init__(self, *shapes):
        super().__init__()
        for number, (inputs, outputs, size, stride, groups) in enumerate(shapes, start=1):
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))

    def pair(self, number, x):
        return getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x))


class Residual(Pairs):
    def __init__(self, inputs, outputs, stride):
        super().__init__((inputs, outputs, 3, stride, 1), (outputs, outputs, 3, 1, 1))
        self.downsample = nn.Identity()
        if inputs != outputs:
            conv = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm2d(outputs))

    def forward(self, x):
        return relu(self.pair(2, relu(self.pair(1, x))) + self.downsample(x))


class Shuffle(Pairs):
    def __init__(self, inputs, outputs, stride):
        half = outputs // 2
        left = [(inputs, inputs, 3, 2, inputs), (inputs, half, 1, 1, 1)] if stride == 2 else []
        first = inputs if left else half, half, 1, 1, 1
        super().__init__(*left, first, (half, half, 3, stride, half), (half, half, 1, 1, 1))
        self.skipped = len(left)

    def forward(self, x):
        left, right = (relu(self.pair(2, self.pair(1, x))), x) if self.skipped else x.chunk(2, 1)
        right = self.pair(self.skipped + 2, relu(self.pair(self.skipped + 1, right)))
        return channel_shuffle(torch.cat([left, relu(self.pair(self.skipped + 3, right))], 1), 2)


class Classifier(Pairs):
    def __init__(self, block, depths, widths, strides, stem_size, head=None):
        super().__init__(
            (3, widths[0], stem_size, 1, 1), *[(widths[-1], head, 1, 1, 1)] * bool(head)
        )
        self.stages = []
        for index, (depth, stride) in enumerate(zip(depths, strides, strict=True)):
            inputs, width = widths[index : index + 2]
            later = (block(width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(block(inputs, width, stride), *later))
            self.add_module(f"layer{index + 1}", self.stages[-1])
        self.last = "linear" if head else "fc"
        self.add_module(self.last, nn.Linear(head or widths[-1], 100))

    def forward(self, images):
        mean, spread = torch.tensor([[0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]])
        x = relu(self.pair(1, ((torch.as_tensor(images) / 255 - mean) / spread).movedim(3, 1)))
        for stage in self.stages:
            x = stage(x)
        x = relu(self.pair(2, x)) if self.last == "linear" else x
        return getattr(self, self.last)(x.mean((2, 3)))


def build(name):
    """With normalisation layers that are far from their defaults, as after training."""
    torch.manual_seed(0)
    if name == "shufflenetv2":
        model = Classifier(Shuffle, (4, 8, 4), (24, 116, 232, 464), (2, 2, 2), 1, 1024)
    else:
        depth = {"resnet8x4": 1, "resnet32x4": 5}[name]
        model = Classifier(Residual, [depth] * 3, (32, 64, 128, 256), (1, 2, 2), 3)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.3, 1.2)
            nn.init.normal_(layer.bias, std=0.1)
    return model
