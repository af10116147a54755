"""Conversion of the caller's inputs to validated rows, label codes and weights, in one or more partitions."""

from .data import Data
from .inputs import Inputs


def load_lazy_data(inputs: Inputs) -> Data:
    from .sharding.dask import DaskData

    return DaskData(inputs)
