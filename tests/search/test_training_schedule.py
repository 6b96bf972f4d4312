import pytest
from method_contexts import build_digits_context

from prunus.context.time_budget import TimeBudget
from prunus.recovery.tuning import TuningResult
from prunus.search import training_schedule
from prunus.search.training_schedule import TrainingSchedule
from prunus.transforms.structured import copy_original


def capture_training_configs(monkeypatch, improved=True):
    configs = []

    def fake_tune(_model, config, *_, **__):
        configs.append(config)
        return TuningResult(10, config.learning_rate, improved, is_learning_rate_tested=True)

    monkeypatch.setattr(training_schedule, "tune_model", fake_tune)
    return configs


@pytest.mark.parametrize(("pass_count", "size"), [(300, 4), (4800, 8), (10**6, None)])
def test_batches_are_split_only_where_time_allows_few_steps(monkeypatch, pass_count, size):
    monkeypatch.setattr(TimeBudget, "estimate_sample_count", lambda *_, **__: pass_count)
    context, configs = build_digits_context(macs=0.5), capture_training_configs(monkeypatch)
    TrainingSchedule(context).train_model(copy_original(context))
    assert max(batch.size for batch in configs[0].batches) == (size or context.splits.train[0].size)


@pytest.mark.parametrize(("improved", "ratio"), [(True, 1), (False, 3)])
def test_kept_learning_rate_decreases_after_round_without_improvement(monkeypatch, improved, ratio):
    context, configs = (
        build_digits_context(macs=0.5),
        capture_training_configs(monkeypatch, improved),
    )
    schedule = TrainingSchedule(context)
    for _ in range(2):
        schedule.train_model(copy_original(context), keep_learning_rate=True)
    assert configs[0].learning_rate / configs[1].learning_rate == pytest.approx(ratio)
    assert bool(context.record.notes) != improved
