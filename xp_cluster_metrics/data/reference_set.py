"""The `reference` option: a second labeled set, such as a gallery, that is searched for neighbors."""

from typing import Any

from ..backends import get_backend
from ..backends.arrays import detach, is_sparse, to_host
from . import validation
from .data import Data, Partition
from .inputs import Inputs
from .labels import are_comparable
from .preparation import prepare_partition
from .soft import Soft


def prepare_reference(inputs: Inputs) -> tuple[Inputs, Partition]:
    """Return the validated inputs, and `inputs.reference` as a partition on the device of X.

    If either feature matrix is sparse, both are converted to CSR.
    """
    if not isinstance(inputs.reference, (tuple, list)) or len(inputs.reference) != 2:
        raise TypeError("reference must be a pair: (X_reference, labels_reference).")
    if inputs.precomputed:
        raise ValueError("metric='precomputed' can't be combined with reference. Pass the features as X.")
    inputs = inputs.validate()
    X: Any = inputs.X
    try:
        reference_X, reference_labels = inputs.reference
        if type(reference_labels) is Soft:
            raise TypeError(
                "neighbor metrics need one label for each row, and not Soft assignments. Pass their argmax."
            )
        reference_inputs = Inputs(
            uses_X=True,
            X=reference_X,
            y_pred=reference_labels,
            noise_label=inputs.ignore_index if inputs.scores_y_true else inputs.noise_label,
            batch_dims=0 if getattr(reference_X, "ndim", 2) > 2 else None,
        ).validate()
        reference_X = reference_inputs.X
        if reference_X.shape[1] != X.shape[1]:
            raise ValueError(f"X_reference has {reference_X.shape[1]} columns, but X has {X.shape[1]}.")
        if is_sparse(X) or is_sparse(reference_X):
            X, reference_X = _convert_to_sparse(X), _convert_to_sparse(reference_X)
        else:
            reference_X, query_backend = detach(reference_X), get_backend(detach(X))
            if (
                not query_backend.shares_arrays_with(get_backend(reference_X))
                or reference_inputs.is_lazy_array
            ):
                reference_X = query_backend.asarray(reference_X)
        reference_inputs = reference_inputs._replace(X=reference_X)
        reference = prepare_partition(reference_inputs, requires_sync=True, gradient=False)
        if not reference.n_rows:
            raise ValueError(
                f"X_reference has no rows besides noise (noise_label={reference_inputs.noise_label!r})."
            )
        with reference.backend.enter_compute_context():
            reference.compute_magnitude()  # raises for NaN or infinity
    except (TypeError, ValueError) as error:
        raise type(error)(f"In reference: {error}") from None
    return inputs._replace(X=X), reference


def validate_reference_labels(data: Data, reference: Partition) -> None:
    """Raise TypeError unless the labels of the queries in `data` are comparable with those of `reference`."""
    if not data.n_rows:
        return
    label_arrays: list[Any] = [data.cluster_labels, reference.cluster_labels]
    query_label, reference_label = (labels.item(0) for labels in label_arrays)
    if not are_comparable(query_label, reference_label):
        raise TypeError(
            "The queries and reference have labels of different types, such as "
            f"{query_label!r} and {reference_label!r}. Use one type for both."
        )


def _convert_to_sparse(X: Any) -> Any:
    if is_sparse(X):
        return X
    X = to_host(X)
    # SciPy's sparse arrays don't support float16.
    return validation.as_canonical_csr(X.astype("float32") if X.dtype == "float16" else X)
