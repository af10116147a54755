"""The formulas, a file per family. Importing a file registers its metrics."""

from . import (
    centroid,
    determinant,
    information,
    label_free,
    neighbors,
    overlap,
    pair_counting,
    pairwise,
    ranking,
    set_matching,
)
