"""Statistics of distances to and between centroids."""
