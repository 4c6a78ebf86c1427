"""The processes that run a stage: this one, local workers, Ray actors, or the ranks that a launcher started."""
