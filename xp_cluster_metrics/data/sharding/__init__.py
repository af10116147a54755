"""Data whose partitions are distributed over Dask blocks or `torch.distributed` ranks."""
