"""The metrics as a few lines of torch, in float32 and with no input checks."""

import torch
from torch.nn import functional

MAX_CHUNK_ELEMENTS = 2**29


def compute_centroids(X, labels, n_clusters):
    counts = X.new_zeros(n_clusters).index_add_(0, labels, X.new_ones(len(X))).clamp(min=1)
    return X.new_zeros(n_clusters, X.shape[1]).index_add(0, labels, X) / counts[:, None], counts


def compute_residuals(X, labels, n_clusters):
    return X - compute_centroids(X, labels, n_clusters)[0][labels]


def compute_mean_squared_error(X, labels, n_clusters):
    return compute_residuals(X, labels, n_clusters).square().sum() / len(X)


def compute_calinski_harabasz(X, labels, n_clusters):
    centroids, counts = compute_centroids(X, labels, n_clusters)
    between_squares = counts @ (centroids - X.mean(0)).square().sum(1)
    return (
        between_squares / (X - centroids[labels]).square().sum() * ((len(X) - n_clusters) / (n_clusters - 1))
    )


def compute_davies_bouldin(X, labels, n_clusters):
    centroids, counts = compute_centroids(X, labels, n_clusters)
    radii = X.new_zeros(n_clusters).index_add(0, labels, (X - centroids[labels]).norm(dim=1)) / counts
    distances = torch.cdist(centroids, centroids) + 1e30 * torch.eye(n_clusters, device=X.device)
    return ((radii[:, None] + radii) / distances).amax(1).mean()


def compute_log_det_ratio(X, labels, n_clusters):
    within, total = compute_residuals(X, labels, n_clusters), X - X.mean(0)
    return len(X) * (torch.logdet(total.T @ total) - torch.logdet(within.T @ within))


def compute_silhouette(X, labels, n_clusters):
    membership = functional.one_hot(labels, n_clusters).to(X.dtype)
    counts, chunks = membership.sum(0), X.split(max(1, MAX_CHUNK_ELEMENTS // len(X)))
    sums = torch.cat([torch.cdist(chunk, X) @ membership for chunk in chunks])
    a = sums.gather(1, labels[:, None])[:, 0] / (counts[labels] - 1)
    b = (sums / counts).masked_fill(membership.bool(), torch.inf).amin(1)
    return ((b - a) / torch.maximum(a, b)).mean()


def compute_adjusted_rand(y_true, y_pred, n_clusters):
    """Return a score for each labeling along the last axis."""
    table = y_true.new_zeros(*y_true.shape[:-1], n_clusters**2)
    table = table.scatter_add_(-1, y_true * n_clusters + y_pred, torch.ones_like(y_true)).double()
    square = table.unflatten(-1, (n_clusters, n_clusters))
    same_both, same_class, same_cluster = (
        (x * (x - 1)).sum(-1) for x in (table, square.sum(-1), square.sum(-2))
    )
    expected = same_class * same_cluster / (y_true.shape[-1] * (y_true.shape[-1] - 1))
    return (same_both - expected) / ((same_class + same_cluster) / 2 - expected)


def compute_soft_squared_error(X, assignments):
    centroids = assignments.T @ X / assignments.sum(0)[:, None]
    return (assignments * torch.cdist(X, centroids).square()).sum() / len(X)


def find_cosine_neighbors(queries, gallery, k):
    gallery, chunk_size = functional.normalize(gallery), max(1, MAX_CHUNK_ELEMENTS // len(gallery))
    return torch.cat(
        [(x @ gallery.T).topk(k).indices for x in functional.normalize(queries).split(chunk_size)]
    )


BASELINES = {
    "MSEI": compute_mean_squared_error,
    "CHI": compute_calinski_harabasz,
    "DBI": compute_davies_bouldin,
    "LDRI": compute_log_det_ratio,
    "SI": compute_silhouette,
}
