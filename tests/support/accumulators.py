"""Functions that fill an accumulator, and that copy one through each of its serialization formats."""

import copy
import io
import json
import pickle

import torch

import xp_cluster_metrics as xcm


def make_accumulator(metrics, *batch, **options):
    """Return an accumulator that has been updated with `batch`."""
    accumulator = xcm.Accumulator(metrics, **options)
    accumulator.update(*batch)
    return accumulator


def _load_into_empty_clone(accumulator, state):
    restored = accumulator.clone_empty()
    restored.load_state_dict(state)
    return restored


def copy_via_state_dict(accumulator):
    return _load_into_empty_clone(accumulator, accumulator.state_dict())


def copy_via_json(accumulator):
    text = json.dumps(accumulator.state_dict(), default=torch.Tensor.tolist)
    return _load_into_empty_clone(accumulator, json.loads(text))


def copy_via_torch_save(accumulator):
    file = io.BytesIO()
    torch.save(accumulator.state_dict(), file)
    return _load_into_empty_clone(accumulator, torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def copy_via_pickle(accumulator):
    return pickle.loads(pickle.dumps(accumulator))


def copy_via_merge(accumulator):
    return accumulator.clone_empty().merge(accumulator)


COPY_FUNCTIONS = [copy_via_json, copy_via_torch_save, copy_via_pickle, copy.deepcopy, copy_via_merge]
