"""The state of an accumulator: summarizing batches, merging, scoring and serializing it."""
