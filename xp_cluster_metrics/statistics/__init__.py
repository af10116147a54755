"""The statistics from which the metrics are computed. Each is written once, against the Array API."""
