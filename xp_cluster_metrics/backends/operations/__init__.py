"""Fused steps. Each has its portable form, chunking, record types and self-test input in one file."""
