"""The time from `train()` to the first batch after a resume, under Hugging Face's Trainer.

    python -m benchmarks.resume

It needs the extra `transformers`, and `datasets`. Both Trainers read the same Parquet files, shuffled, 8 samples
a step. A checkpoint of a late step is made by moving an early one's counters on.
"""

import json
import logging
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from benchmarks.scale import in_a_fork
from headrace import StreamingDataset
from headrace.transformers import StreamingTrainer

FILES, ROWS, TOKENS, REPEATS = 10, 100_000, 32, 3


class FirstBatchError(Exception):
    pass


def trainer_for(folder: Path, *, is_ours: bool, steps: int) -> Any:
    files = sorted(map(str, folder.glob("*.parquet")))
    if is_ours:
        dataset = StreamingDataset(f"{folder}/*.parquet")
    else:
        dataset = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True).shuffle(seed=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1))
    arguments = transformers.TrainingArguments(str(folder / str(is_ours)), max_steps=steps, disable_tqdm=True)
    trainer = (StreamingTrainer if is_ours else transformers.Trainer)(model, arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def save_at(folder: Path, step: int, *, is_ours: bool) -> None:
    trainer = trainer_for(folder, is_ours=is_ours, steps=1)
    trainer.train()
    path = folder / str(is_ours) / "checkpoint-1/trainer_state.json"
    state = json.loads(path.read_text()) | {"global_step": step}
    if is_ours:
        loader = trainer.get_train_dataloader()
        loader.skip(step)
        state["stateful_callbacks"]["headrace"] = loader.state_dict() | {"step": step}
    path.write_text(json.dumps(state))


def seconds_to_resume(folder: Path, *, is_ours: bool) -> float:
    def stop(*_: Any) -> None:
        raise FirstBatchError

    trainer = trainer_for(folder, is_ours=is_ours, steps=120_000)
    trainer.training_step, began = stop, time.perf_counter()
    try:
        trainer.train(resume_from_checkpoint=True)
    except FirstBatchError:
        return time.perf_counter() - began
    raise AssertionError("It took no batch.")


def main() -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel, transformers.Trainer  # noqa: B018  Imports are not timed.
    with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as temporary:
        folder, rng = Path(temporary), np.random.default_rng(0)
        os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
        datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = True, False
        for number in range(FILES):
            tokens = pa.array(list(rng.integers(64, size=(ROWS, TOKENS))))
            table = pa.table({"input_ids": tokens, "labels": tokens})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=10_000)
        for name, is_ours in (("StreamingTrainer", True), ("Trainer over streamed datasets", False)):
            for step in (10, 100_000):
                in_a_fork(partial(save_at, folder, step, is_ours=is_ours))
                times = [in_a_fork(partial(seconds_to_resume, folder, is_ours=is_ours)) for _ in range(REPEATS)]
                print(f"{name}, at step {step:,}: {np.median(times):.2f} s", flush=True)


if __name__ == "__main__":
    main()
