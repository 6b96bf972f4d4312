import more_topologies
import pytest
import topologies
import torch
from pruning_helpers import prune_randomly
from results import save_result

import prunus
from prunus.runtimes.signature import flatten_outputs

CASES = topologies.CASES | more_topologies.CASES


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_twice_pruned_model_reloads_exactly(tmp_path, name):
    original, inputs = CASES[name]()
    once = prunus.load(
        save_result(prune_randomly(original, inputs).model, tmp_path / "once"), original
    )
    twice = prune_randomly(once, inputs).model
    loaded = prunus.load(save_result(twice, tmp_path / "twice"), original)
    with torch.no_grad():
        actual, expected = flatten_outputs(loaded(*inputs)), flatten_outputs(twice(*inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
