"""From datasets to batches: the position, its state, the workers and collation."""

from headrace.stored_names import add_module

# Pickles in checkpoints of release 0.1 begin with these.
add_module("headrace.loading.collation")
add_module("headrace.loading.cursor")
