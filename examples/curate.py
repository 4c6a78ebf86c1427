"""A function that returns a dataset lets a YAML config use any view. See configs/curated.yaml."""

import json
from pathlib import Path

from headrace import StreamingDataset


def long_documents(location: str = "data/text", shortest: int = 64, excluded: str | None = None) -> StreamingDataset:
    """The documents that are long enough, packed. `excluded` is a file from `headrace show --save-indices`."""
    documents = StreamingDataset(location)
    blocks = documents.select(documents.column(len) >= shortest).blocks(129, packing="best_fit")
    return blocks.exclude(**json.loads(Path(excluded).read_text())) if excluded else blocks
