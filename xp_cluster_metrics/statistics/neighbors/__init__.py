"""Exact nearest-neighbor search with deterministic tie breaking, and the per-query scores that use it."""
