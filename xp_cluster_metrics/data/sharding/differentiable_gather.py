"""The samples of all ranks as one partition, differentiable in the samples of this rank."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ...backends.arrays import get_dtype_name, is_sparse
from ...backends.selection import get_host_backend
from ..data import Partition
from ..inputs import PER_ROW_FIELDS, Inputs
from ..labels import encode_labeling, make_label_array
from ..preparation import prepare_partition
from ..soft import Soft
from .torch_distributed import all_gather_results


def all_gather_with_gradient[T](group: Any, compute: Callable[[], T]) -> list[T]:
    """Like `all_gather_results`, but this rank's result stays on its device and in the autograd graph."""
    compute_once = cache(compute)
    results = all_gather_results(group, compute_once)
    results[dist.get_rank(group)] = compute_once()
    return results


def _gather_tensors(group: Any, name: str, array: Any) -> torch.Tensor:
    def convert_to_tensor() -> tuple[torch.Tensor, str]:
        tensor = torch.as_tensor(array)
        return tensor, get_dtype_name(tensor)  # `all_gather_results` sends bfloat16 as float32

    rank_results = all_gather_with_gradient(group, convert_to_tensor)
    if len(shapes := {tuple(tensor.shape[1:]) for tensor, _ in rank_results}) > 1:
        raise ValueError(f"{name} must have the same number of columns on all ranks, got {sorted(shapes)}.")
    local_tensor, _ = rank_results[dist.get_rank(group)]
    device = local_tensor.device
    return torch.cat([torch.as_tensor(x).to(device, getattr(torch, dtype)) for x, dtype in rank_results])


def _gather_labels(group: Any, name: str, labels: Any) -> Any:
    def decode_labels() -> Any:
        codes, _, distinct_labels = encode_labeling(get_host_backend(), labels, name)
        return distinct_labels[codes]

    labels_by_rank = all_gather_results(group, decode_labels)
    return make_label_array(label for rank_labels in labels_by_rank for label in rank_labels.tolist())


def gather_samples(group: Any, inputs: Inputs) -> Partition:
    """Return the samples of all ranks of `group`, in rank order, on the device of this rank's `inputs`."""

    def describe_inputs() -> list[tuple[bool, bool]]:
        nonlocal inputs
        inputs = inputs.validate()
        if is_sparse(inputs.X):
            raise TypeError("A gradient across ranks needs dense X. Pass X.toarray().")
        values = [getattr(inputs, name) for name in PER_ROW_FIELDS]
        return [(value is None, type(value) is Soft) for value in values]

    descriptions = all_gather_results(group, describe_inputs)
    if any(description != descriptions[0] for description in descriptions):
        raise ValueError("The ranks passed different arguments, or only some passed Soft assignments.")
    gathered: dict[str, Any] = {}
    for name in PER_ROW_FIELDS:
        value = getattr(inputs, name)
        if type(value) is Soft:
            gathered[name] = Soft(_gather_tensors(group, name, value.q))
        elif value is not None:
            gather = _gather_labels if name in ("y_pred", "y_true", "groups") else _gather_tensors
            gathered[name] = gather(group, name, value)
    return prepare_partition(inputs._replace(**gathered), requires_sync=True)
