import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from results import Tagger
from torch import nn

from prunus.measure.size import (
    compute_sparsity,
    compute_weight_bytes,
    count_parameters,
    find_prunable_weights,
)
from prunus.measure.storage import collect_stored_state
from prunus.serialization.weights import compute_file_sha256, read_weights, write_weights

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.bool]
TENSORS = st.tuples(
    st.lists(st.integers(0, 40), max_size=3), st.sampled_from(DTYPES), st.floats(0, 1)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text("abé_", min_size=1), TENSORS, min_size=1, max_size=6))
def test_weight_bytes_equals_file_size_and_tensors_round_trip(tmp_path_factory, tensors):
    torch.manual_seed(0)
    model, path = nn.Module(), tmp_path_factory.getbasetemp() / "sized.safetensors"
    for name, (shape, dtype, density) in tensors.items():
        model.register_buffer(
            name, (9 * torch.randn(shape) * (torch.rand(shape) < density)).to(dtype)
        )
    state = collect_stored_state(model)[0]
    packed_shapes = write_weights(state, path)
    assert compute_weight_bytes(model) == path.stat().st_size
    torch.testing.assert_close(
        read_weights(path, packed_shapes, compute_file_sha256(path)), state, rtol=0, atol=0
    )


def test_tied_weights_count_once_and_embeddings_are_not_prunable():
    model = Tagger()
    assert count_parameters(model) == 80 + 288 + 256 + 72 + 72
    assert list(find_prunable_weights(model, keep=["b*", "mix"])) == ["up.weight", "down.weight"]
    nn.init.zeros_(model.up.weight)
    assert compute_sparsity(model, keep=["b*", "mix"]) == 0.5


def test_attention_and_recurrent_weights_are_prunable():
    model = nn.ModuleList([nn.GRU(4, 4), nn.MultiheadAttention(4, 2, add_bias_kv=True)])
    expected_names = ["0.weight_ih_l0", "0.weight_hh_l0", "1.in_proj_weight", "1.out_proj.weight"]
    assert list(find_prunable_weights(model)) == expected_names


def test_stacked_experts_count_towards_sparsity():
    model = nn.Linear(4, 4)
    model.experts = nn.ParameterDict({"up": torch.zeros(3, 4, 4)})
    model.experts.num_experts = 3
    assert compute_sparsity(model) == 0.75
