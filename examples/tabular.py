"""Train and compress a network on tabular data, with custom preprocessing.

python examples/tabular.py train.csv test.csv income OUTPUT_DIR
"""

import sys

import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import LabelEncoder, OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunus


def main(train_file, test_file, label_column, output_directory):
    torch.manual_seed(0)
    frames = pd.read_csv(train_file), pd.read_csv(test_file)
    preprocessor = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ).fit(frames[0].drop(columns=label_column))
    label_encoder = LabelEncoder().fit(frames[0][label_column])
    train, test = (
        TensorDataset(
            torch.tensor(preprocessor.transform(frame.drop(columns=label_column))).float(),
            torch.tensor(label_encoder.transform(frame[label_column])),
        )
        for frame in frames
    )

    model = nn.Sequential(
        nn.Linear(len(train[0][0]), 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, len(label_encoder.classes_)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(3):
        for inputs, target in DataLoader(train, batch_size=128, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step()

    result = prunus.compress(model, train, val=test, macs=0.5, recover="refit")
    print(result)
    result.save(output_directory)
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
