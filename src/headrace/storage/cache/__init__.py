"""The cache on the node's disk, and the downloads that fill it."""
