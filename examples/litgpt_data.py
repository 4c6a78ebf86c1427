"""litgpt's command line, on headrace.

With the data module below, whose steps are the same on any number of devices:

    python examples/litgpt_data.py pretrain pythia-14m --data litgpt_data.Headrace --data.train s3://bucket/train \\
        --data.val s3://bucket/val --data.global_batch_size 512 --train.global_batch_size 512 --resume auto

With one of litgpt's own, which then gets headrace when it imports litdata:

    python examples/litgpt_data.py pretrain pythia-14m --data LitData --data.data_path s3://bucket/train --resume auto
"""

import sys
from dataclasses import dataclass
from typing import Any

from litgpt.data import DataModule

import headrace
import headrace.streaming
from headrace import StreamingDataLoader, StreamingDataset, TokensLoader


@dataclass
class Headrace(DataModule):
    """Blocks of tokens, in any format that headrace reads."""

    train: str
    val: str
    global_batch_size: int
    """The same as litgpt's own train.global_batch_size, which it does not tell a data module."""
    seed: int = 42
    num_workers: int = 2

    def __post_init__(self) -> None:
        super().__init__()

    def connect(self, tokenizer: Any = None, batch_size: int = 1, max_seq_length: int | None = None, **_: Any) -> None:
        self.batch_size, self.blocks = batch_size, TokensLoader(max_seq_length + 1)  # One more, for the targets.

    def train_dataloader(self) -> StreamingDataLoader:
        dataset = StreamingDataset(self.train, item_loader=self.blocks, shuffle=True, seed=self.seed)
        sizes = {"batch_size": self.batch_size, "global_batch_size": self.global_batch_size}
        return StreamingDataLoader(dataset, **sizes, num_workers=self.num_workers)

    def val_dataloader(self) -> StreamingDataLoader:
        dataset = StreamingDataset(self.val, item_loader=self.blocks)
        return StreamingDataLoader(dataset, self.batch_size, drop_last=True, num_workers=self.num_workers)


def main() -> None:
    from litgpt.__main__ import main as litgpt

    sys.modules.update({"litdata": headrace, "litdata.streaming": headrace.streaming})
    litgpt()


if __name__ == "__main__":
    main()
