"""Latency, size and score."""
