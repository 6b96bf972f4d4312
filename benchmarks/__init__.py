"""The benchmarks. docs/benchmarks.md has their commands and results."""

import os

import prunus  # noqa: F401 (disables the telemetry of the peers' libraries, so it comes first)

# Each side runs in a forked process, which cannot use CUDA if an import has initialized it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
