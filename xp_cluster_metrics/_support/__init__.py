"""Helpers of the public modules that compute no score."""
