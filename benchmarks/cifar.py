"""The CIFAR-10 ResNets of He et al. 2016 (section 4.2, shortcut option A) and their data.

`directory` is the `cifar10` subdirectory of the benchmark data.
"""

import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.padding else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(x + y)


class ResNet(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()

        def build_stage(inputs: int, outputs: int) -> nn.Sequential:
            rest = [Block(outputs, outputs) for _ in range((depth - 2) // 6 - 1)]
            return nn.Sequential(Block(inputs, outputs), *rest)

        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            build_stage(16, 16),
            build_stage(16, 32),
            build_stage(32, 64),
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(x.mean((2, 3)))


def load_resnet(directory: Path, depth: int) -> ResNet:
    """Return the trained ResNet of `depth` 20 or 56."""
    model = ResNet(depth)
    model.load_state_dict(load_file(directory / f"resnet{depth}.safetensors"))
    return model.eval()


def load_images(directory: Path, split: str, count: int | None = None) -> TensorDataset:
    """Return the first `count` normalized images and labels of `split`, "train" or "test"."""
    table = pq.read_table(directory / f"{split}.parquet")[:count]
    files = (io.BytesIO(image["bytes"]) for image in table["image"].to_pylist())
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(f).convert("RGB")) for f in files]))
    inputs = (pixels.permute(0, 3, 1, 2).contiguous() / 255 - MEAN) / STD
    return TensorDataset(inputs, torch.tensor(table["label"].to_pylist()))
