"""Assignment of common codes and row indices to partitions that were validated and encoded independently."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ...backends import Backend
from ...backends.arrays import Array, HostArray
from ..data import Partition
from ..labels import Categorical, LabelIndex, find_label_indices, make_label_array


class PartitionSchema(NamedTuple):
    """The fields of `Data` that partitions must agree on."""

    n_rows: int
    total_weight: float
    cluster_labels: HostArray
    class_labels: HostArray | None
    n_features: int
    eps: float
    fits_float32: bool
    weight_eps: float | None

    def to_data_fields(self) -> dict[str, Any]:
        n_classes = 1 if self.class_labels is None else len(self.class_labels)
        return {**self._asdict(), "n_clusters": len(self.cluster_labels), "n_classes": n_classes}


def describe_partition(partition: Partition) -> PartitionSchema:
    partition = partition.remove_unused_codes() if partition.n_rows else partition
    return PartitionSchema._make(getattr(partition, name) for name in PartitionSchema._fields)


def _merge_distinct_labels(labels_by_partition: list[Any], labeling: Any) -> Any:
    """Return the union of the labels: in category order if `labeling` is categorical, and else sorted."""
    if labels_by_partition[0] is None:
        return None
    index = LabelIndex.from_labels()
    for distinct_labels in labels_by_partition:
        index, _ = index.add_labels(distinct_labels)
    order = labeling.categories.tolist() if isinstance(labeling, Categorical) else sorted(index.codes)
    return make_label_array(label for label in order if label in index.codes)


def combine_schemas(
    schemas: list[PartitionSchema], y_pred: Any = None, y_true: Any = None
) -> PartitionSchema:
    """Return the schema of all partitions together. Categorical labels keep their order."""
    if len(feature_counts := {schema.n_features for schema in schemas}) > 1:
        raise ValueError(
            f"X must have the same number of columns in every partition, got {sorted(feature_counts)}."
        )
    nonempty_schemas = [schema for schema in schemas if schema.n_rows] or schemas
    weight_epsilons = [schema.weight_eps for schema in schemas if schema.weight_eps is not None]
    return PartitionSchema(
        n_rows=sum(schema.n_rows for schema in schemas),
        total_weight=sum(schema.total_weight for schema in schemas),
        cluster_labels=_merge_distinct_labels([schema.cluster_labels for schema in schemas], y_pred),
        class_labels=_merge_distinct_labels([schema.class_labels for schema in schemas], y_true),
        n_features=feature_counts.pop(),
        eps=max(schema.eps for schema in nonempty_schemas),
        fits_float32=all(schema.fits_float32 for schema in nonempty_schemas),
        weight_eps=max(weight_epsilons, default=None),
    )


def recode_partition(partition: Partition, global_schema: PartitionSchema) -> Partition:
    """Return `partition` with its local codes replaced by those of `global_schema`."""
    backend = partition.backend
    cluster_labels, class_labels = global_schema.cluster_labels, global_schema.class_labels
    for q, labels in (
        (partition.soft_assignments, cluster_labels),
        (partition.class_probabilities, class_labels),
    ):
        if q is not None and (label_count := len(labels)) != q.shape[1]:  # type: ignore[arg-type]
            raise ValueError(
                "Soft assignments must have the same number of columns in every partition, got "
                f"{q.shape[1]} and {label_count}."
            )

    def convert_to_global_codes(local_codes: Any, local_labels: Any, global_labels: Any) -> Any:
        global_codes = find_label_indices(global_labels, local_labels)
        return backend.take(backend.asarray(global_codes, backend.int_dtype), local_codes)

    fields = global_schema.to_data_fields()
    fields.update(n_rows=partition.n_rows, n_features=partition.n_features, eps=partition.eps)
    fields["codes"] = convert_to_global_codes(partition.codes, partition.cluster_labels, cluster_labels)
    if (class_codes := partition.class_codes) is not None:
        fields["class_codes"] = convert_to_global_codes(class_codes, partition.class_labels, class_labels)
    return partition.replace(**fields)


def concatenate_scored_indices(backend: Backend, results: Sequence[tuple[Array, int]]) -> tuple[Array, int]:
    """Combine the `get_scored_indices` results of consecutive partitions into that of all their rows."""
    offsets = list(accumulate((row_count for _, row_count in results), initial=0))
    global_indices = [indices + offset for (indices, _), offset in zip(results, offsets, strict=False)]
    return backend.xp.concat(global_indices), offsets[-1]
