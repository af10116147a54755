"""Statistics of the pairwise distance matrix, which is computed and reduced one tile at a time."""
