"""Readers whose samples are made, as they are read, from those of other readers."""
