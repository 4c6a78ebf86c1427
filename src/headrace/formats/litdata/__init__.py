"""LitData's chunks, from release 0.2.16 to 0.2.76."""
