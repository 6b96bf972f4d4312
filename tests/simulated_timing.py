"""A deterministic clock for latency measurements, so that no test depends on real timings."""

import torch
from torch.overrides import TorchFunctionMode

from prunus.measure import latency
from prunus.runtimes import latency_table

SECONDS_PER_READ, SECONDS_PER_BYTE = 1e-6, 2e-10


class SimulatedClock(TorchFunctionMode):
    """Advances on every read and, while active, by the size of each PyTorch call's operands."""

    def __init__(self):
        super().__init__()
        self.read_count = self.byte_count = 0

    def read_seconds(self):
        self.read_count += 1
        return SECONDS_PER_READ * self.read_count + SECONDS_PER_BYTE * self.byte_count

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        # Attribute reads such as `weight.dtype` and views such as `weight.t()` move no data.
        if isinstance(output, torch.Tensor) and not output._is_view():
            self.byte_count += sum(
                value.numel() * value.element_size()
                for value in (*args, output)
                if isinstance(value, torch.Tensor)
            )
        return output


def install_simulated_timing(patch):
    """Replace the clock of `prunus.measure.latency` through `patch`, and measure each call once."""
    clock, time_call = SimulatedClock(), latency._time_call

    def time_simulated_call(call, devices):
        # PyTorch does not see the work of an exported model, so its file size is used instead.
        arguments = getattr(call, "args", ())
        file_bytes = sum(arg.size_bytes for arg in arguments if not getattr(arg, "is_eager", True))
        # Restarting from zero makes equal work give equal floating-point durations.
        clock.read_count = clock.byte_count = 0
        with clock:
            return time_call(call, devices) + SECONDS_PER_BYTE * file_bytes

    patch.setattr(latency, "perf_counter", clock.read_seconds)
    patch.setattr(latency, "_time_call", time_simulated_call)
    config = latency.TimingConfig(
        max_burst_calls=1, max_rounds=1, min_profile_runs=1, max_profile_runs=1
    )
    patch.setattr(latency, "_CONFIG", config)
    patch.setattr(
        latency_table, "_CONFIG", latency_table.LatencyTableConfig(min_rounds=1, max_rounds=1)
    )
