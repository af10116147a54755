"""Numba, Triton and `cupyx.jit` overrides of operations, each beside its launcher."""
