"""Compress a custom module, save it, and load it again.

python examples/custom_module.py OUTPUT_DIR
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunus


class GatedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate = nn.Linear(64, 128), nn.Linear(64, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, pixels):
        return self.head(self.value(pixels).relu() * self.gate(pixels).sigmoid())


def main(output_directory):
    torch.manual_seed(0)
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    train = DataLoader(TensorDataset(pixels[:1400], labels[:1400]), batch_size=64, shuffle=True)
    val = TensorDataset(pixels[1400:], labels[1400:])

    model = GatedNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(5):
        for inputs, target in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step()

    result = prunus.compress(model, train, val=val, macs=0.5, recover="refit")
    print(result)
    result.save(output_directory)
    print(prunus.load(output_directory, model=GatedNet()))
    return result


if __name__ == "__main__":
    main(sys.argv[1])
