"""Scatter matrices, their Cholesky factors and their determinants."""
