"""Distributed ranks, resuming, progress and seeding."""
