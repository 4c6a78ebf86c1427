import base64
import io
import json
import os
import runpy
from html.parser import HTMLParser
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

from headrace import (
    CombinedStreamingDataset,
    ParallelStreamingDataset,
    Shuffle,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    TokensLoader,
    optimize,
    train_test_split,
)
from tests.formats import writers
from tests.samples import write
from tests.training import quiet_trainer

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="alert(2)">\x1b]0;title\x07\r\x9b\u202egnp.exe\nsample 9'


def numbers(folder, values, **options):
    optimize(int, values, folder, num_workers=0, **options)
    return StreamingDataset(folder)


def samples_of(result):
    assert result.status == 0, result.err
    return [each["sample"] for each in result.json["samples"]]


def at_step(headrace, step, *datasets, checkpoint="run.pt"):
    return headrace("show", *datasets, "--step", step, "--checkpoint", checkpoint, "--json")


def test_by_index(headrace):
    numbers("data", range(100, 120))
    assert samples_of(headrace("show", "data", "--json")) == [100, 101, 102, 103, 104]
    assert samples_of(headrace("show", "data", 7, "--json", -1, "2:4", "18:")) == [107, 119, 102, 103, 118, 119]
    assert "sample 7\n  (int): 107\n" in headrace("show", "data", 7).out
    for wrong in (20, -21, "30:40"):
        assert "has 20" in headrace("show", "data", wrong).error
    assert "An index looks like" in headrace("show", "data", "seven").error


def test_every_kind_of_value(headrace):
    sample = {"a": [float("nan"), 1.5], "b": b"\0\1", "c": {"d": torch.ones(2, dtype=torch.bfloat16), "e": [None, "x"]}}
    optimize(lambda _: sample, [0], "data", num_workers=0)
    expected = {"a": ["nan", 1.5], "b": {"base64": "AAE="}, "c": {"d": [1, 1], "e": [None, "x"]}}
    assert samples_of(headrace("show", "data", "--json")) == [expected]
    assert samples_of(headrace("show", "data", "--json", "--columns", "b")) == [{"b": expected["b"]}]
    assert "c.d (bfloat16[2]): 1.0 1.0\n" in headrace("show", "data").out
    assert "no column 'z'" in headrace("show", "data", "--columns", "z").error


def test_other_formats(headrace, tmp_path):
    writers.mds(tmp_path / "mds", writers.mds_samples(12))
    assert samples_of(headrace("show", "mds", 6, "--json")) == [{"id": 6, "text": "weir 6 ✓", "vector": [0, 1]}]
    writers.llmc(tmp_path / "flat/a.bin", np.arange(30, dtype="uint16"))
    assert "--block-size" in headrace("show", "flat").error
    assert samples_of(headrace("show", "flat", 2, "--block-size", 3, "--json")) == [[6, 7, 8]]


def test_tokens_are_decoded(headrace):
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": {"?": 0, "mill": 1, "race": 2, "\x1b[2J": 3}, "unk_token": "?"}
    Path("tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    optimize(np.array, [[1, 2, -100], [3, 2, 1]], "data", item_loader=TokensLoader(), num_workers=0)
    flags = ["show", "data", "--tokenizer", "tokenizer.json"]
    assert [each["decoded"][""] for each in headrace(*flags, "--json").json["samples"]] == [
        "mill race",
        "\x1b[2J race mill",
    ]
    assert "(int64[2]): \\x1b[2J\n" in headrace(*flags, "--block-size", 2).out


def test_text_stays_text_in_the_terminal(headrace):
    optimize(lambda _: {HOSTILE: HOSTILE, "long": "é" * 5000}, [0], "data", num_workers=0)
    lines = headrace("show", "data").out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if line.startswith("sample")] == ["sample 0"]
    assert lines[-2].endswith("(4,000 more characters)")
    assert "é" * 5000 in headrace("show", "data", "--full").out
    as_json = headrace("show", "data", "--json")
    assert as_json.out.strip().isprintable()
    assert samples_of(as_json)[0][HOSTILE] == HOSTILE


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(Image.open(io.BytesIO(base64.b64decode(dict(attributes)["src"].partition(",")[2]))))

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_the_images_and_only_text(headrace):
    picture = writers.picture(1, (20, 10))
    channels_first = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    file = writers.image_file(picture, "PNG")
    sample = {"pil": picture, "tensor": channels_first, "file": file, "cut": file[:60], HOSTILE: HOSTILE}
    optimize(lambda _: sample, [0], "data", num_workers=0)
    assert headrace("show", "data", "--html", "page.html").status == 0
    page = Page("page.html")
    assert [image.tobytes() for image in page.images] == [picture.tobytes()] * 3
    assert "script" not in page.tags
    assert page.text.count('</pre><script>alert(1)</script><img src=x onerror="alert(2)">\\x1b') == 2
    assert "\u202e" not in page.text
    assert "This image can't be decoded" in page.text
    assert "No such file" in headrace("show", "data", "--html", "missing/page.html").error


class Watcher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), {}

    def training_step(self, batch, batch_idx):
        self.seen.setdefault(self.global_step, []).extend(batch.tolist())
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
def test_a_trainers_steps_need_only_the_locations(headrace):
    for name, start in (("web", 0), ("code", 5000)):
        optimize(lambda n: np.arange(n, n + 40), range(start, start + 800, 40), name, num_workers=0)
    data = StreamingDataModule(
        ["web", "code"],
        weights=[3, 1],
        val_split=0.1,
        item_loader=TokensLoader(8),
        global_batch_size=12,
        seed=5,
        num_workers=0,
    )
    trainer, model = quiet_trainer(max_steps=20, accumulate_grad_batches=2), Watcher()
    trainer.fit(model, data)
    trainer.save_checkpoint("run.pt")
    os.rename("web", "moved")
    for step in (0, 7, 19):
        assert sorted(samples_of(at_step(headrace, step, "code", "moved"))) == sorted(model.seen[step])
    first = at_step(headrace, 7, "code", "moved").json["samples"][0]
    assert samples_of(headrace("show", first["source"], first["index"], "--block-size", 8, "--json")) == [
        first["sample"]
    ]
    assert "none of the datasets given" in at_step(headrace, 7, "code").error


def plain_run():
    return StreamingDataLoader(StreamingDataset("a", subsample=1.5), 8, shuffle=Shuffle(lanes=4, window=2), seed=3)


def unshuffled_run():
    return StreamingDataLoader(train_test_split(StreamingDataset("a", subsample=0.9), [0.2, 0.7], seed=9)[1], 8)


def concatenated_run():
    sources = [StreamingDataset("b", name="second"), StreamingDataset("a")]
    return StreamingDataLoader(CombinedStreamingDataset(sources), 8, shuffle=True)


def parallel_run():
    both = ParallelStreamingDataset([StreamingDataset("a"), StreamingDataset("b")], epoch_size=48)
    return StreamingDataLoader(both, 8, shuffle=True, collate_fn=lambda pairs: torch.tensor(pairs).flatten())


@pytest.mark.parametrize(
    ("make", "datasets"), [(plain_run, "a"), (unshuffled_run, "a"), (concatenated_run, "ab"), (parallel_run, "ba")]
)
def test_past_and_future_steps_of_a_loop(headrace, make, datasets):
    numbers("a", range(60))
    numbers("b", range(1000, 1030))
    loader, seen = make(), []
    while len(seen) < 25:
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == 4:
                torch.save({"model": torch.ones(3), "data": {"train": loader.state_dict()}}, "run.pt")
    numbers("a", range(500, 510), mode="append")
    for step in (0, 3, 4, 24):
        assert samples_of(at_step(headrace, step, *datasets)) == seen[step]


def test_a_removed_source_is_not_needed(headrace):
    a, b = numbers("a", range(60)), numbers("b", range(1000, 1030))
    before = StreamingDataLoader(CombinedStreamingDataset([a, b], weights=[1, 1]), 8, shuffle=True)
    next(iter(before))
    after = StreamingDataLoader(CombinedStreamingDataset([b], weights=[1]), 8, shuffle=True)
    after.load_state_dict(before.state_dict())
    batch = next(iter(after))
    Path("run.json").write_text(json.dumps(after.state_dict()))
    assert samples_of(at_step(headrace, 1, "b", checkpoint="run.json")) == batch.tolist()
    assert "checkpoint from before" in at_step(headrace, 0, "b", checkpoint="run.json").error


def test_a_checkpoint_in_a_bucket(headrace, s3_folder):
    loader = StreamingDataLoader(numbers("a", range(60)), 8, shuffle=True)
    batch = next(iter(loader))
    torch.save(loader.state_dict(), file := io.BytesIO())
    s3_folder.store().write("run.pt", file.getvalue())
    options = ["--storage-options", json.dumps(s3_folder.storage_options)]
    assert samples_of(at_step(headrace, 0, "a", *options, checkpoint=f"{s3_folder.url}/run.pt")) == batch.tolist()


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_checkpoints_that_cannot_serve(headrace):
    a, _ = numbers("a", range(60)), numbers("b", range(30))

    def error(checkpoint, *arguments):
        torch.save(checkpoint, "run.pt")
        return at_step(headrace, 0, "a", *arguments).error

    def after_a_step(dataset):
        next(iter(loader := StreamingDataLoader(dataset, 4, shuffle=True)))
        return loader.state_dict()

    assert "no checkpoint at" in at_step(headrace, 0, "a").error
    assert "could run code" in error({"x": MakesFolder()})
    assert not os.path.exists("made")
    assert "no state of a headrace loader" in error({"x": 1})
    assert "before the first step" in error(StreamingDataLoader(a).state_dict())
    assert "FILE.py:FUNCTION" in error(after_a_step(a.select(range(9))))
    assert "did not read" in error(after_a_step(a), "b")
    assert "--loader: 0 for 'x', 1 for 'y'" in error({"x": after_a_step(a.select(range(9))), "y": after_a_step(a)})
    assert len(samples_of(at_step(headrace, 0, "a", "--loader", 1))) == 4
    Path("run.pt").write_bytes(b"")
    assert "run.pt" in at_step(headrace, 0, "a").error
    assert "go together" in headrace("show", "a", "--step", 3).error


CURATED = """
import json, os
from headrace import StreamingDataset

def train():
    documents = StreamingDataset("documents")
    blocks = documents.select(documents.column(len) > 2).blocks(16, packing="best_fit")
    return blocks.exclude(**json.load(open("bad.json"))) if os.path.exists("bad.json") else blocks
"""


def test_from_a_spike_to_a_run_without_its_documents(headrace):
    write("documents", [np.full(1 + n % 11, n + 1) for n in range(400)], tokens=True)
    Path("data.py").write_text(CURATED)

    def run(state=None):
        loader = StreamingDataLoader(runpy.run_path("data.py")["train"](), 4, shuffle=True)
        if state:
            loader.load_state_dict(state)
        return [(batch, loader.state_dict()) for batch in loader]

    def documents_in(steps):
        return sorted({token - 1 for batch, _ in steps for token in batch.flatten().tolist() if token})

    first = run()
    torch.save(first[2][1], "run.pt")
    assert "FILE.py:FUNCTION" in at_step(headrace, 5, "documents").error
    shown = at_step(headrace, "5:7", "data.py:train").json["samples"]
    assert [each["step"] for each in shown] == [5] * 4 + [6] * 4
    assert sorted(number for each in shown for number in each["documents"]) == documents_in(first[5:7])
    for steps in ("5:7", "9"):
        saved = headrace(
            "show", "data.py:train", "--step", steps, "--checkpoint", "run.pt", "--save-indices", "bad.json"
        )
    bad = documents_in([*first[5:7], first[9]])
    assert json.loads(Path("bad.json").read_text())["documents"] == bad
    assert "12 samples" in saved.err
    resumed = run(first[2][1])
    assert not {*bad} & {*documents_in(resumed)}
    assert [
        n for n, pair in enumerate(zip(first[3:], resumed, strict=True), 3) if not torch.equal(pair[0][0], pair[1][0])
    ] == [5, 6, 9]
    torch.save(resumed[-3][1], "run.pt")
    assert samples_of(at_step(headrace, 5, "data.py:train")) == resumed[2][0].tolist()
    assert "That excludes 12 of its" in saved.err
    assert "--arguments" in at_step(headrace, 5, "data.py:train", "--arguments", '{"other": 1}').error
    assert "from document" in headrace("show", "documents", "--block-size", 8).out


def test_indices_of_a_mixture_are_saved_by_source(headrace):
    sources = [numbers("a", range(60)), StreamingDataset(numbers("b", range(100, 130)).input_dir, name="second")]
    loader = StreamingDataLoader(CombinedStreamingDataset(sources), 30, shuffle=True)
    batch = sorted(next(iter(loader)).tolist())
    torch.save(loader.state_dict(), "run.pt")
    command = ("show", "a", "b", "--step", 0, "--checkpoint", "run.pt", "--save-indices", "bad.json")
    headrace(*command)
    saved = json.loads(Path("bad.json").read_text())
    assert saved[os.path.abspath("a")]["indices"] + [100 + each for each in saved["second"]["indices"]] == batch
    Path("bad.json").write_text("my notes")
    assert "Name another file" in headrace(*command).error
    assert Path("bad.json").read_text() == "my notes"
