"""Metric evaluation: builds requests from names and options, and computes their scores from the inputs."""
