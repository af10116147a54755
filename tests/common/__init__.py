"""Suites that run over every metric in the registry."""
