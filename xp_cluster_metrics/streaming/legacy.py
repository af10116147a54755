"""Migrations of the state dicts and pickles of earlier releases to the current format."""

from collections.abc import Mapping
from typing import Any

from ..backends import get_backend
from ..backends.arrays import FLOAT64_EPS, Array, get_eps, is_array, to_host
from ..backends.selection import get_host_backend
from ..options import CLASS_DEFAULTS
from ..registry import METRICS
from .schema import StateSchema, make_constructor_arguments


def migrate_pickle(pickled: dict[str, Any]) -> dict[str, Any]:
    """Return `pickled` in the format of `Accumulator.__getstate__`. Release 0.1.0 pickled `__dict__`."""
    if "_wanted" not in pickled:
        return pickled
    arguments = make_constructor_arguments(pickled["_wanted"], pickled)
    return {"arguments": arguments, "state": pickled["_streams"]}


def migrate_configuration(
    state_dict: Mapping[str, Any], configuration: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return `state_dict`, with the settings that an earlier format omitted taken from `configuration`.

    Before format 3, `score_collection` didn't pass `n_classes` or `ignore_index` to the metrics that read X.
    """
    metric_names = (entry.partition(" ")[0] for entry in configuration["metrics"])
    if state_dict["version"] >= 3 or not all("X" in METRICS[name].inputs for name in metric_names):
        return state_dict
    return {name: configuration[name] for name in CLASS_DEFAULTS} | dict(state_dict)


def migrate_state_dict(state_dict: Mapping[str, Any], schema: StateSchema) -> Mapping[str, Any]:
    """Return `state_dict` with the keys of the current format. The argument is not modified."""
    version = state_dict["version"]
    if version == 1:
        state_dict = _migrate_version_1_to_2(state_dict)
    if version <= 2:
        state_dict = _migrate_version_2_to_3(state_dict, schema)
    return state_dict


def _migrate_version_1_to_2(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    migrated = {"moments.unit": 1.0, **state_dict} if "moments.counts" in state_dict else dict(state_dict)
    factor_keys = {"moments.within": "moments.within_root", "moments.scatters": "moments.cluster_roots"}
    for scatter_key, factor_key in factor_keys.items():
        if scatter_key in migrated:
            migrated[factor_key] = _factorize_saved_scatter(migrated[scatter_key], scatter_key)
    if any(key.startswith(("moments.", "table.", "rows.")) for key in migrated):
        points = migrated.get("moments.anchors", migrated.get("rows.X"))
        has_statistics = any(key.startswith(("moments.", "table.")) for key in migrated)
        migrated |= {
            "n_rows": int(has_statistics),
            "n_features": 0 if points is None else points.shape[1] if is_array(points) else len(points[0]),
            "total_weight": 1,
            "weight_eps": FLOAT64_EPS,
        }
    return migrated


def _factorize_saved_scatter(scatter: Any, key: str) -> Array:
    """Return R such that R'R equals `scatter`, which is a matrix or a stack of matrices saved under `key`."""
    host = get_host_backend()
    xp, eps = host.xp, get_eps(scatter) if is_array(scatter) else FLOAT64_EPS
    with host.enter_compute_context():
        scatter = to_host(scatter).astype(float)
        column_norms = xp.sqrt(xp.linalg.diagonal(scatter))[..., None, :]
        eigenvalues, eigenvectors = xp.linalg.eigh(xp.nan_to_num(scatter / column_norms / column_norms.mT))
        if not (min_eigenvalue := eigenvalues.min(initial=0)) > -0.01:
            raise ValueError(
                f"Invalid state_dict: {key!r} must be positive semidefinite, but its correlation matrix has "
                f"the eigenvalue {min_eigenvalue:g}."
            )
        is_significant = eigenvalues > (scatter.shape[-1] + 32) * eps
        return xp.sqrt(eigenvalues * is_significant)[..., None] * eigenvectors.mT * column_norms


def _migrate_version_2_to_3(state_dict: Mapping[str, Any], schema: StateSchema) -> dict[str, Any]:
    migrated, has_ignore_index = dict(state_dict), schema.ignore_index is not None
    migrated["has_batches"] = any(key == "n_rows" or "." in key for key in migrated)
    migrated["predates_y_true"] = schema.has_retrieval
    if has_ignore_index and "total_weight" in migrated and migrated.get("ignore_index") is None:
        migrated["counted_weight"] = migrated["total_weight"]  # see `migrate_configuration`
    if "items.totals" in migrated:  # format 2 lacks the column that counts the undefined items
        backend = get_backend(totals := migrated["items.totals"])
        with backend.enter_compute_context():
            totals = backend.asarray(totals, backend.float_dtype)
            migrated["items.totals"] = backend.xp.concat([totals, backend.zeros(totals.shape[0], 1)], axis=1)
    if has_ignore_index and "table.counts" in migrated and "table.cells" not in migrated:
        # In format 2, a batch whose rows were all ignored could add labels without adding table columns.
        backend = get_backend(counts := migrated["table.counts"])
        with backend.enter_compute_context():
            counts = backend.asarray(counts)
            if (missing_column_count := len(migrated["table.labels"]) - counts.shape[1]) > 0:
                padding = backend.zeros(counts.shape[0], missing_column_count, dtype=counts.dtype)
                migrated["table.counts"] = backend.xp.concat([counts, padding], axis=1)
    return migrated
