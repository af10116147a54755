"""Conversion of user inputs to arrays of the required shape and dtype, with errors that suggest a fix."""

import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Integral, Number
from typing import Any

import numpy as np

from ..backends import get_backend
from ..backends.arrays import (
    Array,
    detach,
    get_dtype_kind,
    get_library,
    is_compiling,
    is_sparse,
    is_traced,
    to_host,
    unwrap_tensor,
)
from .labels import Categorical, is_hashed_by_value, make_missing_label_error
from .soft import Soft

LOGITS_HINT = "For logits or one-hot rows pass their argmax, and for probabilities xcm.Soft(q)."


def _has_masked_entries(value: Any) -> bool:
    ma = sys.modules.get("numpy.ma")  # no masked array can exist unless this module was imported
    if ma and isinstance(value, Sequence):
        has_masked_array = any(issubclass(cls, ma.MaskedArray) for cls in set(map(type, value)))
        return has_masked_array and any(map(ma.is_masked, value))
    return bool(ma and isinstance(value, ma.MaskedArray) and ma.is_masked(value))


def _as_array(value: Any, name: str) -> Array:
    if type(value) is np.ndarray and not is_compiling():
        return value
    if get_library(value) not in (None, "numpy"):
        return unwrap_tensor(value, name)
    if value is None:
        raise ValueError(f"{name} is required by the requested metrics, but it is None.")
    if is_compiling():
        return sys.modules["torch"].as_tensor(value)
    # NumPy would index any other container element by element. That recursion never ends if indexing returns
    # the container's type again, as it does for AnnData.
    for candidate in (value, *(value[:1] if isinstance(value, (list, tuple)) else ())):
        is_container = hasattr(candidate, "__getitem__") and not isinstance(candidate, Sequence)
        is_array_like = hasattr(candidate, "__array__") or hasattr(candidate, "__array_interface__")
        if is_container and not is_array_like:
            raise TypeError(
                f"{name} must be an array, a list or a data frame, but it holds a "
                f"{type(candidate).__name__}. Pass the array inside it, such as adata.X or "
                "adata.obsm['X_pca']."
            )
    if _has_masked_entries(value):
        raise ValueError(f"{name} has masked entries. Fill them, or drop their rows.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{name} could not be read as an array ({error}). Stack it into a single array."
        ) from error


def _infer_float_dtype(objects: np.ndarray) -> Any:
    """Return the float dtype that matches the precision of `objects`, or None unless all are real numbers."""
    types = set(map(type, objects.flat))
    if not all(issubclass(cls, Number | np.bool_) and not issubclass(cls, complex) for cls in types):
        return None
    return np.result_type(*types) if types and types <= {np.float16, np.float32} else np.float64


def make_missing_noise_labels_error(noise_label: Any) -> ValueError:
    return ValueError(
        f"noise_label={noise_label!r} is a label of y_pred, which is None. For y_true, pass ignore_index."
    )


def make_inexact_integer_error(name: str, has_float64: bool = True) -> ValueError:
    limit, dtype = ("2**53", "float64") if has_float64 else ("2**24", "float32")
    return ValueError(
        f"{name} has integers above {limit} that {dtype} would round. Subtract an offset first, or convert "
        "them to floats to accept the rounding."
    )


def _validate_float_conversion(values: Iterable[Any], name: str) -> None:
    """Raise ValueError if `values` contains an integer that float64 can't represent exactly."""
    integers = (
        int(x)
        for x in values
        if isinstance(x, Integral) or (isinstance(x, Decimal) and x == x.to_integral() and x.is_finite())
    )
    if any(abs(x) >> 1023 or int(float(x)) != x for x in integers):
        raise make_inexact_integer_error(name)


def _exceeds_exact_integers(array: np.ndarray) -> bool:
    return bool(array.size) and max(array.max(), -float(array.min())) >= 2**53


def _is_vector_column(array: np.ndarray) -> bool:
    """Return whether an object array holds a vector per sample, like a data frame's column of embeddings."""
    return array.ndim == 1 and any(isinstance(x, (list, tuple)) or getattr(x, "ndim", 0) for x in array[:64])


def _stack_vectors(column: np.ndarray, name: str) -> Array:
    vectors = column.tolist()
    try:
        if all(get_library(vector) not in (None, "numpy") for vector in vectors):  # keep dtype and device
            return get_backend(vectors[0]).xp.stack(vectors)
        vectors = [to_host(vector) if get_library(vector) else vector for vector in vectors]
        stacked = np.array(vectors)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{name} is a column of vectors, but some are missing or differ in length ({error})."
        ) from error
    may_have_rounded = stacked.dtype == np.float64 and _exceeds_exact_integers(stacked)
    return as_real_array(vectors if may_have_rounded else stacked, name)


def _extract_frame_values(frame: Any) -> Any:
    """Validate the columns of a pandas or Polars frame. Return its values, or the frame for `np.asarray`."""
    if len(frame.columns) == 1:
        values = np.asarray(frame[frame.columns[0]])
        if values.ndim > 1 or (values.dtype == object and _is_vector_column(values)):
            return values
    for column, dtype in zip(frame.columns, frame.dtypes, strict=True):
        if hasattr(dtype, "is_numeric"):  # Polars
            is_numeric = dtype.is_numeric() or dtype.to_python() is bool
        elif dtype.name == "object":
            is_numeric = _infer_float_dtype(np.asarray(frame[column])) is not None
        else:
            is_numeric = dtype.kind in "fiub"
        if not is_numeric:
            raise TypeError(
                f"X's column {column!r} holds {dtype}, not numbers. Encode it or drop it. If it holds "
                "embedding vectors, pass that column alone."
            )
        if "int64" in str(dtype).lower():  # the frame converts it to the common dtype of all columns
            values = np.asarray(frame[column])
            if values.dtype.kind in "iu" and _exceeds_exact_integers(values):
                _validate_float_conversion(values.tolist(), f"X's column {column!r}")
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    has_nullable_column = any(hasattr(dtype, "numpy_dtype") for dtype in frame.dtypes)
    if has_nullable_column and all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
        # By default, pandas converts nullable columns to Python floats, which hides their precision.
        common_dtype = np.result_type(*dtypes)
        return frame.to_numpy(common_dtype if common_dtype.kind == "f" else np.float64, na_value=np.nan)
    return frame


def as_real_array(value: Any, name: str) -> Array:
    array = value if type(value) is not np.ndarray and is_sparse(value) else _as_array(value, name)
    if isinstance(array, np.ndarray) and array.dtype == object:
        if _is_vector_column(array):
            return _stack_vectors(array, name)
        if (dtype := _infer_float_dtype(array)) is None:
            raise ValueError(f"{name} has missing or non-numeric entries. Fill them, or drop their rows.")
        if name == "X":
            _validate_float_conversion(array.flat, name)
        return array.astype(dtype)
    is_feature_list = name == "X" and isinstance(value, (list, tuple)) and not is_compiling()
    if is_feature_list and array.dtype == np.float64 and _exceeds_exact_integers(array):
        _validate_float_conversion(np.array(value, dtype=object).flat, name)
    if isinstance(array, np.ndarray) and array.dtype == np.longdouble:
        return array.astype(np.float64)
    if type(array).__module__.startswith("cupyx"):
        raise TypeError(
            f"{name} is a cupyx sparse matrix. Pass {name}.toarray(), or {name}.get() for SciPy's."
        )
    if not get_dtype_kind(array):
        if "float" in str(array.dtype):
            raise TypeError(
                f"{name} holds {array.dtype}, which has no arithmetic. Convert it to bfloat16 or float32."
            )
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Convert it to floats.")
    return array


def as_canonical_csr(matrix: Any) -> Any:
    """Return `matrix` in CSR format, with duplicate entries summed in its dtype, as `toarray` does."""
    from scipy.sparse import csr_array

    matrix = csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def split_matrix(X: Array) -> dict[str, Array]:
    """Return the arrays that store X: itself if it is dense, or else the arguments of `make_csr_array`."""
    return {"data": X.data, "indices": X.indices, "indptr": X.indptr} if is_sparse(X) else {"X": X}


def make_csr_array(values: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    """Return a canonical CSR array. Raise ValueError if an index lies outside `shape`."""
    from scipy.sparse import csr_array

    matrix = csr_array((values, indices, indptr), shape=shape)
    matrix.check_format(full_check=True)
    return as_canonical_csr(matrix)


def as_features(value: Any, precomputed: bool = False) -> Array:
    """Return X as a real (N, D) array of any library, or as a CSR array."""
    library = get_library(value)
    is_frame = library is None and hasattr(value, "columns") and hasattr(value, "dtypes")
    X = as_real_array(_extract_frame_values(value) if is_frame else value, "X")
    if X.ndim != 2:
        hint = "Flatten each sample to a row, or pass batch_dims if the labels have several axes too."
        if X.ndim < 2:
            hint = "The data comes before the labels; for a single feature, use X.reshape(-1, 1)."
        raise ValueError(f"X must have shape (rows, features), got {tuple(X.shape)}. {hint}")
    if X.shape[1] == 0:
        raise ValueError(f"X has no columns: its shape is {tuple(X.shape)}.")
    if library == "torch" and "strided" not in str(X.layout):
        raise TypeError(f"X is a {X.layout} tensor. Pass X.to_dense(), or a SciPy sparse matrix.")
    if precomputed and is_sparse(X):
        raise TypeError("Precomputed distances must be dense: a sparse X omits most of the distances.")
    return as_canonical_csr(X) if library is None and is_sparse(X) else X


def _as_vector(array: Array, name: str, row_count: int | None, hint: str) -> Array:
    if len(array.shape) == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if len(array.shape) != 1:
        raise ValueError(f"{name} must have shape (rows,) or (rows, 1), got {tuple(array.shape)}. {hint}")
    if row_count is not None and array.shape[0] != row_count:
        raise ValueError(f"{name} has {array.shape[0]} entries for {row_count} rows. Pass one per row.")
    return array


def _as_categorical(value: Any, name: str) -> Categorical | None:
    """Return a pandas categorical or a Polars enum as a `Categorical`, and None for any other value."""
    if hasattr(value, "columns") and len(value.columns) == 1:
        value = value[value.columns[0]]
    categories: Any = getattr(getattr(value, "dtype", None), "categories", None)
    if not hasattr(categories, "to_numpy"):
        return None
    if hasattr(value, "to_physical"):
        codes = value.to_physical().to_numpy()
    else:
        codes = getattr(value, "array", value).codes
    if not np.all(codes >= 0):
        raise make_missing_label_error(name)
    categories = categories.to_numpy()
    if categories.dtype == object and not all(map(is_hashed_by_value, set(map(type, categories)))):
        return None  # equal values may be listed as several categories
    return Categorical(codes, categories)


def as_label_array(value: Any, name: str) -> Array | Categorical | Soft:
    """Return the labels as an array, a `Categorical` or a `Soft`, with any number of axes."""
    if type(value) is Soft:
        q = as_real_array(value.q, f"The soft {name}")
        if q.ndim < 2 or not q.shape[-1] or is_sparse(q) or get_library(q) == "dask":
            raise ValueError(
                f"The soft {name} must be a dense (rows, clusters) array in memory, got {q!r:.80}."
            )
        return Soft(q)
    labels = value
    if not isinstance(value, Categorical):
        labels = (hasattr(value, "to_numpy") and _as_categorical(value, name)) or _as_array(value, name)
    if isinstance(value, (list, tuple)) and isinstance(labels, np.ndarray) and labels.size:
        # NumPy's type promotion converts 1 to "1", NaN to "nan", and 2**63 to a float.
        dtype_kind = labels.dtype.kind
        if dtype_kind in "US" or (dtype_kind == "f" and np.abs(labels).max() >= 2**53):
            labels = np.array(value, dtype=object)
    return labels


def as_labels(value: Any, name: str, row_count: int | None = None) -> Array | Categorical | Soft:
    """Return the labels with exactly one axis, which must have `row_count` entries unless that is None."""
    labels = value if type(value) is np.ndarray and not is_compiling() else as_label_array(value, name)
    if len(labels.shape) == 1 and row_count in (None, labels.shape[0]):
        return labels
    hint = "Pass batch_dims=0 to pool all the labels, or, to a metric, batch_dims=1 for a score per item."
    if not labels.shape:
        hint = "Pass one label for each row, such as an estimator's labels_."
    if type(labels) is Soft and len(labels.shape) > 1:
        raise ValueError(f"The soft {name} has shape {tuple(labels.q.shape)}, not (rows, clusters). {hint}")
    if len(labels.shape) > 1 and get_dtype_kind(labels) == "f":
        hint += f" {LOGITS_HINT}"
    return _as_vector(labels, name, row_count, hint)


def as_weights(value: Any, row_count: int) -> Array:
    weights = detach(as_real_array(value, "sample_weight"))
    return _as_vector(weights, "sample_weight", row_count, "Pass one weight per row.")


def as_scalar_label(label: Any, name: str) -> Any:
    if getattr(label, "ndim", None) == 0:
        return label.item()
    if isinstance(label, Iterable) and not isinstance(label, (str, bytes)):
        raise TypeError(f"{name} must be one label, got {label!r}. Give those rows a common label first.")
    return label


def as_count(value: Any, name: str) -> int | None:
    """Return a positive integer or a 0-d integer array as a Python int. None is returned unchanged."""
    if value is None or (type(value) is int and value > 0):
        return value
    if get_library(value) and is_traced(value):
        raise ValueError(f"{name} determines array shapes, so it can't be traced. Pass a Python int.")
    if get_library(value):
        is_integer = value.ndim == 0 and get_dtype_kind(value) == "i"
    else:
        is_integer = isinstance(value, Integral)
    if not is_integer or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return int(value)


def as_batch_dims(value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 0:
        raise ValueError(f"batch_dims must be a number of leading axes, such as 0 or 1, got {value!r}.")
    return int(value)


def validate_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
