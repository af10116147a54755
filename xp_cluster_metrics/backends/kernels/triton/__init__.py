"""Fused kernels for torch CUDA tensors."""

from . import (
    cluster_totals,
    codebook,
    counting,
    diagonal_shifts,
    distance_gradient,
    distance_sums,
    moments,
    radii,
    ranges,
    residuals,
    scatter,
    score_rules,
    separation,
    shortlists,
    table_totals,
)
from .launch import KERNELS

__all__ = ["KERNELS"]
