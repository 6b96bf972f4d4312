"""The methods that train on labels, on a detector that computes its own loss."""

import copy

import pytest
import torch
from torch import nn

import prunus
from prunus.methods import ExactL0, Rewind, Saliency

detection = pytest.importorskip("torchvision.models.detection")


def build_detector():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.ReLU())
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    return detection.RetinaNet(
        backbone, 2, 32, 32, anchor_generator=anchors, score_thresh=0.0, detections_per_img=4
    ).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["rewind", "saliency", "exact-l0"])
def test_detector_is_finetuned_on_its_own_loss(monkeypatch, name):
    torch.manual_seed(0)
    model, losses = build_detector(), []
    initial = copy.deepcopy(build_detector().state_dict())
    compute_loss = detection.RetinaNet.compute_loss

    def record_loss(*args):
        losses.append(compute_loss(*args))
        return losses[-1]

    monkeypatch.setattr(detection.RetinaNet, "compute_loss", record_loss)
    target = {"boxes": torch.tensor([[8.0, 8, 24, 24]]), "labels": torch.tensor([1])}
    data = [(list(torch.rand(3, 3, 32, 32)), [target] * 3) for _ in range(4)]
    method = {
        "rewind": Rewind(initial=initial, target=0, ratio=0.5),
        "saliency": Saliency(ratio=0.5),
        "exact-l0": ExactL0(),
    }[name]
    report = prunus.compress(
        model, data, val=data[:1], sparsity=0.4, steps=8, recover="finetune", method=method
    ).report
    assert report.after.sparsity >= 0.4
    assert len(losses) >= sum(entry.steps for entry in report.history) > 0
