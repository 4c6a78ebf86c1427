"""MosaicML Streaming's shards."""
