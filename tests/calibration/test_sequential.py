import copy
from contextlib import closing
from functools import partial

import pytest
import torch
from pruning_helpers import analyze_inputs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from wrapped_models import build_wrapped_model, make_batch

from prunus.calibration.autocast import NO_AUTOCAST
from prunus.calibration.sequential import iterate_layers
from prunus.data.batch import Batch

CONTEXTS = {
    "autocast": partial(torch.autocast, "cpu", torch.float16),
    "grad": torch.enable_grad,
    "inference": torch.inference_mode,
    "device": partial(torch.device, "meta"),
    "saved_tensor_hooks": torch.autograd.graph.save_on_cpu,
    "dispatch_mode": partial(FlopCounterMode, display=False),
    "attention_backend": partial(sdpa_kernel, SDPBackend.MATH),
}


def get_torch_state():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.empty(()).device,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True) is None,
        torch.backends.cuda.flash_sdp_enabled(),
    )


@pytest.mark.parametrize("layer_count", [1, 3])  # With 1, passes are closed inside the context.
@pytest.mark.parametrize("name", CONTEXTS)
def test_context_in_forward_affects_only_its_own_pass(name, layer_count):
    contexts, inner_states, outer_states = [torch.no_grad], set(), set()

    class Model(nn.Sequential):
        def forward(self, x):
            outer_states.add(get_torch_state())
            with contexts[-1]():
                inner_states.add(get_torch_state())
                x = self[1](self[0](x))
                inner_states.add(get_torch_state())
            outer_states.add(get_torch_state())
            return self[2](x.float())

    model = Model(*(nn.Linear(4, 4) for _ in range(3)))
    structure = analyze_inputs(model, (torch.ones(2, 4),))
    contexts.append(CONTEXTS[name])
    inner_states.clear()
    outer_states.clear()
    batches, layers = [Batch((torch.ones(2, 4),), size=2)] * 3, structure.layers[:layer_count]
    initial_state = get_torch_state()
    passes = iterate_layers(
        model, model, structure, layers, batches, [100] * layer_count, NO_AUTOCAST
    )
    with closing(passes), torch.no_grad():
        expected_state = get_torch_state()
        for _ in layers:
            assert len(next(passes)[1]) == len(batches)
            assert get_torch_state() == expected_state
    assert get_torch_state() == initial_state
    assert len(inner_states) == len(outer_states) == 1
    assert inner_states != outer_states


@torch.no_grad()
def test_both_passes_merge_the_same_tokens():
    original, batch = build_wrapped_model("vit")[1], make_batch("vit", 4)
    structure, student = (
        analyze_inputs(original, batch.slice_samples(0, 2).args),
        copy.deepcopy(original),
    )
    student.pos_embed.add_(1e-2 * torch.randn_like(student.pos_embed))
    layers = [layer for layer in structure.layers if layer.module == "blocks.2.attn.qkv"]
    passes = iterate_layers(original, student, structure, layers, [batch], [1], NO_AUTOCAST)
    with closing(passes):
        pair = next(passes)[1][0]
        expected, actual = pair.teacher.suspended_call.x, pair.student.suspended_call.x
    assert expected.shape[1] < 65
    assert (actual - expected).norm() < 0.1 * expected.norm()
