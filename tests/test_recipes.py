"""The recipes that take a user's own files, on files of that kind. tests/test_examples.py has the others."""

import importlib
import json
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from PIL import Image, ImageDraw
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from headrace import StreamingDataLoader, StreamingDataset, TokensLoader
from headrace.cli import main
from tests.topology.ranks import ROOT, in_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run(name, command):
    """Gives the Trainer's last metrics, its step, and whether it resumed."""

    def job():
        trainer = importlib.import_module(name).main(command.split())
        metrics = {} if trainer is None else {name: float(each) for name, each in trainer.callback_metrics.items()}
        return trainer and metrics | {"step": trainer.global_step, "resumed": bool(trainer.ckpt_path)}

    return in_process(job)


def test_classification_from_a_bucket(s3_folder, tmp_path, monkeypatch, rng):
    for number in range(90):
        Path(f"photos/{number % 3}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 120, (*rng.integers(40, 90, 2), 3)) + 100 * np.eye(3, dtype=int)[number % 3]
        Image.fromarray(pixels.astype("u1")).save(f"photos/{number % 3}/{number}.jpg")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_folder.endpoint)
    command = f"{s3_folder.upload(tmp_path / 'photos').url}/**/*.jpg --classes 3 --epochs"
    assert run("classify_images", f"{command} 2")["step"] == 10
    assert run("classify_images", f"{command} 4") == {"val_accuracy": 1, "step": 20, "resumed": True}


def test_segmentation_keeps_a_mask_on_its_picture(rng):
    for folder in ("images", "masks"):
        Path("scenes", folder).mkdir(parents=True)
    for number in range(60):
        mask, corner = Image.new("L", (120, 80)), rng.integers(0, 40, 2)
        ImageDraw.Draw(mask).rectangle([*corner, *(corner + 40)], fill=1)
        mask.save(f"scenes/masks/{number}.png")
        mask.point(lambda value: 255 * value).save(f"scenes/images/{number}.jpg", quality=95)
    run("segment", "prepare scenes data")
    dataset = StreamingDataset("data", transform=importlib.import_module("segment").augment)
    loader = StreamingDataLoader(dataset, 60)
    (first,), (second,) = loader, loader
    assert ((first["image"][..., 0] > 127) == first["mask"]).float().mean() > 0.99
    assert (first["mask"] == second["mask"]).float().mean() < 0.9
    assert run("segment", "train data --classes 2")["val_accuracy"] > 0.97


def test_pretraining_from_raw_text_attends_inside_documents(rng):
    words = ["END", *"abcdefghijklmnopqrst"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "END"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    for name, first in (("web", 1), ("code", 11)):
        texts = [" ".join(words[first : first + length]) for length in rng.integers(2, 11, 200)]
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        assert main(f"optimize {name}.jsonl {name} --tokenizer tokenizer.json --end-token END".split()) == 0
    recipe = importlib.import_module("pretrain_mixture")
    blocks = next(iter(StreamingDataLoader(StreamingDataset("web", item_loader=TokensLoader(32, boundaries=True)), 4)))
    batch, model = recipe.flatten(blocks), recipe.Model(21, 32)
    # A piece ends after an end token, and at the end of a block.
    ends = [place + 1 for place, token in enumerate(batch["input_ids"].tolist()) if token == 0 or place % 32 == 31]
    assert batch["cu_seqlens"].tolist() == [0, *ends]
    assert (batch["labels"] == -100).nonzero().flatten().tolist() == [end - 1 for end in ends]
    changed = batch | {"input_ids": torch.cat([torch.tensor([20]), batch["input_ids"][1:]])}
    differs = (model(batch) != model(changed)).any(1)
    assert differs.tolist() == [place < ends[0] for place in range(128)]
    outcome = run("pretrain_mixture", "web code --weights 0.8 0.2 --vocabulary 21 --context 32 --steps 50")
    assert outcome["train_loss"] < 0.7  # A guess gives 3, and only a document's end is left to chance.


def test_speech_is_decoded_resampled_and_learnt(rng):
    pitches, lines = {"a": 500, "b": 1500, "c": 3000}, []
    for number in range(80):
        text = "".join(letter for letter, _ in groupby(rng.choice(list(pitches), rng.integers(1, 9))))
        rate, channels, kind = [(8000, 1, "wav"), (44_100, 2, "flac")][number % 2]
        wave = np.concatenate([np.sin(2 * np.pi * pitches[each] * np.arange(rate // 10) / rate) for each in text])
        soundfile.write(f"{number}.{kind}", np.stack([wave / 2] * channels, 1), rate)
        lines.append({"audio_filepath": f"{number}.{kind}", "text": text})
    Path("manifest.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run("speech", "prepare manifest.jsonl data")
    clips = StreamingDataset("data", transform=importlib.import_module("speech").decode)
    for line, clip in zip(lines, clips, strict=True):
        assert len(clip["wave"]) == 1600 * len(line["text"])
        assert 10 * np.abs(np.fft.rfft(clip["wave"][:1600])).argmax() == pitches[line["text"][0]]
    first, later = (run("speech", f"train data --seconds 3 --epochs {epochs}") for epochs in (1, 8))
    assert later["resumed"]
    assert later["val_loss"] < first["val_loss"] / 2


def test_a_table_with_nulls(rng):
    age, income, unknown = rng.integers(18, 80, 4000), rng.normal(size=4000), rng.random((2, 4000)) < 0.2
    target = unknown[0] | (~unknown[1] & (income > 0))
    columns = {"age": pa.array(age, mask=unknown[0]), "income": pa.array(income, mask=unknown[1]), "late": target}
    parquet.write_table(pa.table(columns), "loans.parquet", row_group_size=500)
    assert run("tabular", "loans.parquet --features age income --target late")["val_accuracy"] > 0.95


def test_a_forecast(rng):
    hours = np.arange(600)
    values = [level + np.sin(2 * np.pi * hours / 24 + level) for level in accumulate(rng.uniform(5, 50, 4))]
    times = np.datetime64("2026-01-01T00:00:00") + hours * np.timedelta64(1, "h")
    columns = {"sensor": np.arange(4).repeat(600), "time": np.tile(times, 4), "value": np.concatenate(values)}
    parquet.write_table(pa.table(columns), "readings.parquet", row_group_size=500)
    outcome = run("forecast", "readings.parquet --validate-from 2026-01-21 --epochs 2")
    assert outcome["step"] == 2 * (4 * (480 - 59) // 64)
    assert outcome["val_error"] < 0.01  # The mean alone gives 0.5.
