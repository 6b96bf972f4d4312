import datasets
import pytest
from torch.utils.data import DataLoader, Subset

from prunus.tasks.class_names import assign_class_names
from prunus.tasks.task import Task


class NamedDataset(list):
    classes = ("cat", "dog")


def build_feature_dataset():
    features = datasets.Features({"label": datasets.ClassLabel(names=["cat", "dog"])})
    return datasets.Dataset.from_dict({"label": [0, 1]}, features)


@pytest.mark.parametrize("build_dataset", [lambda: NamedDataset([0, 1]), build_feature_dataset])
@pytest.mark.parametrize(
    ("model_names", "expected"),
    [(None, "dog"), ({0: "LABEL_0", 1: "LABEL_1"}, "dog"), ({0: "no", 1: "yes"}, "yes")],
)
def test_data_names_the_classes_unless_the_model_does(build_dataset, model_names, expected):
    task = Task()
    task.class_names = model_names
    assign_class_names(task, [[1, 2], DataLoader(Subset(build_dataset(), [0]))])
    assert task.class_names[1] == expected
