"""Where a job writes: its files, its journal, its commit, and what it may delete."""
