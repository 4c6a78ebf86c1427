"""Writes Trainer checkpoints with pickled classes and with changing accumulation. Release 0.1 made `v1-trainer`:

python -m tests.golden.make_trainer tests/golden/v1-trainer
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

import headrace
from tests.training import Recorder, quiet_trainer

# Pickles hold absolute paths. This one leads to the working directory, wherever that is.
HERE = "/proc/self/cwd"


class KeepsArguments(Recorder):
    def __init__(self, arguments=None):
        super().__init__()
        self.save_hyperparameters(logger=False)


def values():
    return [
        headrace.TokensLoader(8, boundaries=True),
        headrace.Shuffle(lanes=4, window=2, run_bytes=200),
        headrace.PadCollate({"labels": -100}, multiple_of=4),
        headrace.Topology(1, 2),
    ]


def datasets():
    numbers = headrace.StreamingDataset(f"{HERE}/v1/numbers", transform=abs)
    return [
        numbers.select([3, 5, 8]),
        headrace.StreamingDataset(f"{HERE}/v1/numbers", subsample=0.5),
        headrace.StreamingDataset(f"{HERE}/v1/tokens", item_loader=headrace.TokensLoader(8), transform=sum),
        headrace.StreamingDataset(f"{HERE}/v1-trainer/rows.parquet", transform={"id": abs}),
        headrace.CombinedStreamingDataset([numbers, range(4)]),
    ]


def noisy(samples):
    return np.array(samples) * 1000 + np.random.randint(1000)


def accumulating(way, steps, checkpoint=None):
    callback = {
        "scheduler": GradientAccumulationScheduler({0: 2, 1: 4}),
        "callback": LambdaCallback(on_train_start=lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 3)),
    }[way]
    model, trainer = Recorder(), quiet_trainer(max_steps=steps, callbacks=[callback])
    data = headrace.StreamingDataModule(range(30), batch_size=4, collate_fn=noisy, num_workers=0)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer, model.steps


def save_with(arguments, name):
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(KeepsArguments(arguments), headrace.StreamingDataModule(range(30), batch_size=4, num_workers=0))
    trainer.save_checkpoint(name)


def main(folder):
    from pyarrow import parquet, table

    parquet.write_table(table({"id": [1, -2, 3]}), folder / "rows.parquet")
    save_with(values(), folder / "values.ckpt")
    data = datasets()
    others = [headrace.StreamingDataLoader(data[0]), headrace.StreamingSampler(9)]
    others.append(headrace.StreamingDataModule(data[1]))
    save_with([*data, headrace.StreamingDataset(f"{HERE}/v1/types")], folder / "datasets.ckpt")
    save_with(others, folder / "loaders.ckpt")
    expected = {}
    for way in ("scheduler", "callback"):
        accumulating(way, 5)[0].save_checkpoint(folder / f"{way}.ckpt")
        expected[way] = accumulating(way, 10)[1]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(Path(sys.argv[1]).parent)
    main(Path(Path(sys.argv[1]).name))
