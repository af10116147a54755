"""Accumulators pickled by release 0.1.0 name this class. `Accumulator.__setstate__` migrates them."""

from collections import namedtuple

Request = namedtuple("Request", "metric metric_options shared_options")
