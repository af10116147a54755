"""The class-by-cluster table of counts, and the statistics derived from it."""
