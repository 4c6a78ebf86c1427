"""Writes other tools' files into a folder, with the states that the installed release saves on them."""

import io
import json
import sys
import tarfile
from pathlib import Path

import lightning
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from headrace import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader

BLOCKS = {"item_loader": TokensLoader(4)}
OPTIONS = {"row_groups": BLOCKS, "one_group": BLOCKS, "leftover_tokens": BLOCKS, "flat": BLOCKS}
NAMES = [*OPTIONS, "table", "tar", "leftovers", "missed", "joined", "splits", "iceberg"]


def loader(folder, name, ending=""):
    if name == "mixture":
        sources = [StreamingDataset(folder / each, name=each) for each in ("table", "joined")]
        dataset = CombinedStreamingDataset(sources, weights=[1, 1], epoch_size=200)
    else:
        dataset = StreamingDataset(f"{folder / name}{ending}", **OPTIONS.get(name, {}))
    return StreamingDataLoader(dataset, batch_size=1, shuffle=True, seed=7, collate_fn=first_number)


def first_number(samples):
    value = (
        next(value for key, value in samples[0].items() if key != "__key__")
        if isinstance(samples[0], dict)
        else samples[0]
    )
    return int(np.ravel(value)[0])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch, _):
        self.seen.append(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, checkpoint=None, **limits):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **limits)
    trainer.fit(model := Model(), loader(folder, "row_groups"), ckpt_path=checkpoint)
    return trainer, model.seen


def _table(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"n": values}), path, store_schema=False, **options)


def _tar(numbers):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for number in numbers:
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = len(content := b"%d" % number)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def write(folder):
    documents = np.arange(60).reshape(10, 6).tolist()
    _table(folder / "row_groups/a.parquet", documents, row_group_size=3)
    _table(folder / "one_group/a.parquet", documents)
    _table(folder / "leftover_tokens/a.parquet", documents)
    _table(folder / "leftover_tokens/_temporary/a.parquet", documents)
    _table(folder / "table/year=1/a.parquet", range(100, 112), row_group_size=5)
    _table(folder / "table/year=2/a.parquet", range(112, 120))
    for name in ("leftovers/a.parquet", "leftovers/_temporary/0/a.parquet", "missed/b.parquet", "splits/train.parquet"):
        _table(folder / name, range(8))
    for name in ("missed/000000_0", "splits/test.parquet", "iceberg/data/a.parquet"):
        _table(folder / name, range(8, 16))
    _table(folder / "elsewhere/a.parquet", range(16, 24))
    (folder / "missed/a").symlink_to("../elsewhere")
    files = {"tar/a.tgz": _tar(range(12)), "joined/a.tgz": _tar(range(8)) + _tar(range(8, 16))}
    files |= {"iceberg/metadata/v1.metadata.json": b"{}", "flat/a.bin": np.arange(60, dtype="<u2").tobytes()}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def main(folder):
    write(folder)
    expected = {}
    for name in [*NAMES, "mixture"]:
        batches = iter(made := loader(folder, name))
        first = [next(batches) for _ in range(6)]
        expected[name] = {"first": first, "state": made.state_dict(), "rest": list(batches)}
    fit(folder, max_steps=6)[0].save_checkpoint(folder / "trainer.ckpt")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
