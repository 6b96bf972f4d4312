"""Orchestration of one job: prepare the inputs, run the method, build the result."""
