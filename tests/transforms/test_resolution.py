import pytest
import torch
import torch.nn.functional as F
from torch import nn
from wrapped_models import build_cnn, build_vit, compute_logits, find_options

from prunus.data.batch import Batch
from prunus.structure.edits import create_edited_copy, get_edits
from prunus.transforms.resolution import find_resolution_options


class ConvolutionWithHead(nn.Module):
    """Applies the function `head` to the features of one convolution and to the image."""

    def __init__(self, head):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3, padding=1), head

    def forward(self, image):
        return self.head(self.conv((image - 0.5) / 2), image)


def make_images(height, width):
    return Batch((torch.randn(2, 3, height, width),), size=2)


def find_sizes(model, batch):
    return [o.wrappers[0].size for o in find_options(find_resolution_options, model, batch)]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((224, 224), [(n, n) for n in (208, 192, 176, 160, 144, 128, 112)]),
        ((32, 64), [(28, 56), (24, 48), (20, 40), (16, 32)]),
        ((28, 28), []),
    ],
)
def test_sizes_descend_to_half_of_the_image(shape, expected):
    model = ConvolutionWithHead(lambda features, _: features.mean((2, 3)))
    assert find_sizes(model, make_images(*shape)) == expected


@pytest.mark.parametrize(
    ("shape", "resized_shape"),
    [((64, 64), (48, 48)), ((128, 96), (96, 72)), ((56, 40), (48, 40))],
)
def test_edited_model_equals_the_original_on_a_resized_image(shape, resized_shape):
    model = build_cnn()
    option = find_options(find_resolution_options, model, make_images(64, 64))[1]
    batch = make_images(*shape)
    resized = batch.map_tensors(lambda x: F.interpolate(x, resized_shape, mode="bilinear"))
    actual = compute_logits(create_edited_copy(model, option), batch)
    torch.testing.assert_close(actual, compute_logits(model, resized), atol=1e-6, rtol=1e-5)


def test_resized_model_has_only_smaller_options_which_replace_its_size():
    model, batch = build_cnn(), make_images(64, 64)
    options = find_options(find_resolution_options, model, batch)
    resized = create_edited_copy(model, options[1])
    assert find_options(find_resolution_options, resized, batch) == options[2:]
    assert get_edits(create_edited_copy(resized, options[2])) == options[2]


UNSUPPORTED_HEADS = {
    "spatial output": lambda x, _: F.interpolate(x, (32, 32)),
    "second consumer": lambda x, image: x.mean((2, 3)) + image.mean(),
    "size as a factor": lambda x, image: x.mean((2, 3)) * image.shape[-1],
    "size as a number": lambda x, image: x.mean((2, 3)) * float(image.size(2)),
    "fixed flatten": lambda x, _: x.flatten(1),
    "soft coordinates": lambda x, _: (x.mean(2).softmax(-1) * torch.arange(x.shape[3])).sum(-1),
    "argmax coordinates": lambda x, _: x.flatten(2).argmax(-1),
}


@pytest.mark.parametrize("name", UNSUPPORTED_HEADS)
def test_no_option_where_the_output_depends_on_the_image_size(name):
    assert not find_sizes(ConvolutionWithHead(UNSUPPORTED_HEADS[name]), make_images(32, 32))


def test_no_option_for_a_model_with_a_position_table():
    assert not find_sizes(build_vit(), make_images(32, 32))
