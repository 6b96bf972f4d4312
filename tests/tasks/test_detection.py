import pytest
import torch
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

from prunus.data.batch import Batch
from prunus.tasks.infer import infer_task


def test_torchvision_detector_trains_on_its_own_loss():
    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 4, 4, stride=4)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = RetinaNet(backbone, 2, min_size=32, max_size=32, anchor_generator=anchors).eval()
    images = [torch.rand(3, 32, 32)]
    target = {
        "boxes": torch.tensor([[4.0, 4, 20, 20], [5, 5, 5, 9]]),
        "labels": torch.ones(2).long(),
    }
    batch = Batch((images,), {}, [target])
    task = infer_task(model, [batch])
    assert task.supports_finetuning

    loss = task.compute_training_loss(model, batch, None)
    assert loss.requires_grad and not any(module.training for module in model.modules())
    valid_target = {key: value[:1] for key, value in target.items()}
    assert loss.item() == pytest.approx(sum(model.train()(images, [valid_target]).values()).item())

    exact = valid_target | {"scores": torch.ones(1)}
    assert task.compute_loss([exact], batch) == 0
    assert task.compute_loss([{key: value[:0] for key, value in exact.items()}], batch) == 1
