"""The demo: train a small residual network on the bundled digits dataset, then compress it."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from prunus.api import compress
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed
from prunus.pipeline.result import Result

_WIDTH = 96
_EPOCH_COUNT = 4
_VALIDATION_SIZE = 400


def _build_convolution(in_channels: int, out_channels: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions of `width` channels with an identity shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _build_convolution(width, width), _build_convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class DigitsNet(nn.Module):
    """A residual classifier of 8x8 digit images."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _build_convolution(1, _WIDTH)
        self.blocks = nn.Sequential(ResidualBlock(_WIDTH), ResidualBlock(_WIDTH))
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(F.relu(self.stem(x))).mean((2, 3)))


def load_digit_splits() -> tuple[TensorDataset, TensorDataset]:
    """Return training and validation splits of the UCI digits (Alpaydin and Kaynak)."""
    pixels, labels = (torch.from_numpy(array) for array in load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, val = order[_VALIDATION_SIZE:], order[:_VALIDATION_SIZE]
    return TensorDataset(images[train], labels[train]), TensorDataset(images[val], labels[val])


def train_digits_net(data: TensorDataset) -> DigitsNet:
    """Return a DigitsNet trained on `data` with a fixed seed."""
    with use_seed(0):
        model = DigitsNet()
        loader = DataLoader(data, batch_size=32, shuffle=True, drop_last=True)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, _EPOCH_COUNT * len(loader))
        for _ in create_progress_bar(range(_EPOCH_COUNT), "Training a model to compress"):
            for images, labels in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(images), labels).backward()
                optimizer.step()
                schedule.step()
    return model.eval()


def compress_digits_net() -> Result:
    """Return a trained DigitsNet compressed to 20% of its MACs."""
    train, val = load_digit_splits()
    model = train_digits_net(train)
    # Python overhead dominates the latency of one 8x8 image, so the example is a batch.
    return compress(model, train, val=val, macs=0.2, recover="refit", example=val[:32])
