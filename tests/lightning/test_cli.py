"""The data module under `LightningCLI`, and credentials in what Lightning saves."""

import copy
import json
import pickle
import sys
import zipfile

import fsspec
import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset

import headrace
from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule, StreamingDataset
from tests.samples import write
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SECRET = "testing-secret"
TRAINER = {"accelerator": "cpu", "max_steps": 2, "enable_progress_bar": False, "enable_model_summary": False}


class Add:
    def __init__(self, amount: int):
        self.amount = amount

    def __call__(self, value):
        return value + self.amount


class AddToId(Add):
    def __call__(self, sample):
        return {"id": sample["id"] + self.amount}


def double(value):
    return 2 * value


def double_id(sample):
    return {"id": 2 * sample["id"]}


class Remembering(StreamingDataModule):
    def __init__(self, note: str = "kept", **options):
        super().__init__(**options)
        self.save_hyperparameters()


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    write(tmp_path / "data", [{"id": number} for number in range(8)])


def cli(data, *, run=False, kind=StreamingDataModule):
    config = json.dumps({"seed_everything": False, "trainer": TRAINER, "data": {"num_workers": 0} | data})
    return LightningCLI(Recorder, kind, run=run, args=["fit"] * run + ["--config", config])


def dataset(input_dir, **options):
    return {"class_path": "headrace.StreamingDataset", "init_args": {"input_dir": input_dir, **options}}


ADD = {"class_path": f"{__name__}.Add", "init_args": {"amount": 10}}
ADD_ID = {"class_path": f"{__name__}.AddToId", "init_args": {"amount": 10}}
ONE = dataset("data", transform=[ADD_ID])


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        ({"train": "data"}, [0, 1]),
        ({"train": ["data", dataset("data")]}, [0, 1]),
        ({"train": dataset("data", transform={"id": ADD})}, [10, 11]),
        ({"train": "data", "train_transform": f"{__name__}.double_id"}, [0, 2]),
        ({"train": "data", "train_transform": [f"{__name__}.double_id"] * 2}, [0, 4]),
        ({"train": "data", "train_transform": {"id": ADD}}, [10, 11]),
        ({"train": "data", "train_transform": {"id": [ADD, f"{__name__}.double"]}}, [20, 22]),
        ({"train": "data", "train_transform": [ADD_ID, ADD_ID]}, [20, 21]),
        ({"train": dataset("data", transform=[ADD_ID, f"{__name__}.double_id"])}, [20, 22]),
        ({"train": "data", "train_batch_transform": [ADD_ID], "eval_batch_transform": {"id": ADD}}, [10, 11]),
        ({"train": "data", "train_batch_transform": {"id": [ADD]}, "eval_transform": ADD_ID}, [10, 11]),
        ({"train": "data", "eval_collate_fn": {"class_path": "headrace.PadCollate"}, "skip_steps": {0: 1}}, [2, 3]),
        ({"train": [dataset("data"), "data"], "weights": [1, 0], "val_split": 0.125, "columns": ["id"]}, [1, 2]),
        ({"train": {"class_path": "headrace.CombinedStreamingDataset", "init_args": {"datasets": [ONE]}}}, [10, 11]),
        ({"train": "data", "collate_fn": {"class_path": "headrace.PadCollate"}}, [0, 1]),
    ],
)
def test_datasets_and_transforms_in_a_config(data, ids):
    first = cli(data | {"batch_size": 2, "shuffle": False})
    first.parser.save(first.config, "config.yaml", skip_none=False)  # As its callback does.
    for each in (first, LightningCLI(Recorder, StreamingDataModule, run=False, args=["--config=config.yaml"])):
        assert next(iter(each.datamodule.train_dataloader()))["id"].tolist() == ids


@pytest.mark.parametrize(
    "train", ["s3://bucket/data", "gs://bucket/data", ["s3://bucket/a", "gs://bucket/b"], "data/index.json"]
)
def test_a_location_is_not_opened_while_parsing(train, monkeypatch):
    opened = []
    monkeypatch.setattr(fsspec, "open", lambda path, *_, **__: opened.append(path) or 1 / 0)
    module = cli({"train": train, "val": train}).datamodule
    assert opened == []
    assert module._splits["train"] == train


def saved_text(folder, weights_only=True):
    texts = {path.name: path.read_bytes() for path in folder.rglob("*.yaml")}
    for path in folder.rglob("*.ckpt"):
        torch.load(path, weights_only=weights_only)
        with zipfile.ZipFile(path) as archive:
            texts["checkpoint"] = b"".join(map(archive.read, archive.namelist()))
    return {name: text.decode("latin-1") for name, text in texts.items()}


@pytest.mark.parametrize("nested", [False, True])
def test_credentials_reach_nothing_that_the_cli_saves(nested, s3_folder, tmp_path):
    url, options = s3_folder.upload(tmp_path / "data").url, s3_folder.storage_options
    assert SECRET in options.values()
    data = {"train": [dataset(url, storage_options=options)]} if nested else {"train": url, "storage_options": options}
    assert len(cli(data, run=True, kind=Remembering).model.steps) == 2
    texts = saved_text(tmp_path / "lightning_logs")
    assert texts.keys() == {"config.yaml", "hparams.yaml", "checkpoint"}
    for text in texts.values():
        assert SECRET not in text
        assert all(kept in text for kept in ("kept", url, options["endpoint_url"]))
    # The saved config runs again, on the credentials of the environment.
    (saved,) = (tmp_path / "lightning_logs").rglob("config.yaml")
    assert len(LightningCLI(Recorder, Remembering, args=["fit", f"--config={saved}"]).model.steps) == 2


def test_credentials_reach_no_hyperparameters_outside_the_cli(s3_folder, tmp_path):
    url, options = s3_folder.upload(tmp_path / "data").url, s3_folder.storage_options
    signed = f"https://user:{SECRET}@127.0.0.1/data?signature={SECRET}"
    module = Remembering(
        train=StreamingDataset(url, storage_options=options), test=signed, storage_options=options, num_workers=0
    )
    quiet_trainer(max_steps=2, logger=True, enable_checkpointing=True).fit(Recorder(), module)
    texts = saved_text(tmp_path / "lightning_logs")
    assert texts.keys() == {"hparams.yaml", "checkpoint"}
    assert not any(SECRET in text for text in texts.values())
    assert yaml.safe_load(texts["hparams.yaml"])["test"] == "https://127.0.0.1/data"


class Holder(Recorder):
    def __init__(self, data: Dataset | None = None, storage_options: dict | None = None, address: str = ""):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return StreamingDataLoader(StreamingDataset("data"))


class Keeping(StreamingDataset):
    def __init__(self, url, storage_options):
        super().__init__(url, storage_options=storage_options)
        self.storage_options, self.offset = storage_options, 100

    def __getitem__(self, index):
        return {"id": super().__getitem__(index)["id"] + self.offset}


def ids_in(holder):
    loader = holder.train_dataloader() if isinstance(holder, L.LightningDataModule) else holder
    loader = loader if isinstance(loader, DataLoader) else StreamingDataLoader(loader, 2)
    return [batch["id"].tolist() for batch in loader]


def test_a_models_arguments_are_stored_without_secrets_and_open_again(s3_folder, tmp_path):
    url, options = s3_folder.upload(tmp_path / "data").url, s3_folder.storage_options
    plain = StreamingDataset(url, storage_options=options, shuffle=True, seed=3)
    view = headrace.train_test_split(plain, [0.25, 0.75])[1].select([0, 2, 3, 5])
    view.shuffle = False
    ours = {
        "view": view,
        "mixture": headrace.CombinedStreamingDataset([plain, view], weights=[1, 2]),
        "loader": StreamingDataLoader(plain, 4, num_workers=1),
        "module": StreamingDataModule(url, storage_options=options, batch_size=2, num_workers=0),
    }
    others = {
        "subclass": Keeping(url, options).select([1, 6]),
        "indices": headrace.StreamingSampler(plain, 2),
    }
    signed = f"https://user:{SECRET}@127.0.0.1/data?X-Amz-Signature={SECRET}"
    for name, held in (("ours", ours), ("others", others)):
        model = Holder(held, storage_options=options, address=signed)
        trainer = quiet_trainer(max_steps=1, logger=True, enable_checkpointing=True, default_root_dir=name)
        trainer.fit(model)
        trainer.save_checkpoint(f"{name}-weights/last.ckpt", weights_only=True)
        texts = saved_text(tmp_path / name, name == "ours")
        texts |= {"weights": saved_text(tmp_path / f"{name}-weights", False)["checkpoint"], "repr": repr(held)}
        assert len(texts) == 4
        assert [key for key, text in texts.items() if SECRET in text or "headrace.datasets" in text] == []
        assert model.hparams.storage_options == options
        stored = torch.load(f"{name}-weights/last.ckpt", weights_only=False)["hyper_parameters"]["data"]
        for key in held.keys() - {"indices"}:  # On the credentials of the environment.
            assert ids_in(stored[key]) == ids_in(held[key])
    assert list(stored["indices"]) == list(others["indices"])
    assert SECRET.encode() in pickle.dumps(copy.deepcopy(view))  # As workers and spawned ranks get it.


def test_a_stored_dataset_is_opened_only_when_it_is_used(tmp_path):
    torch.save(StreamingDataset("data", allow_pickle=True), "dataset.pt")
    (tmp_path / "data").rename("moved")
    dataset = copy.deepcopy(torch.load("dataset.pt"))
    assert repr(dataset) == f"<StreamingDataset {tmp_path}/data>"
    with pytest.raises(HeadraceError, match="came from a checkpoint.*no dataset at"):
        len(dataset)
    (tmp_path / "moved").rename("data")
    assert dataset[3] == {"id": 3}


def test_a_models_dataset_in_a_config_leaves_no_secret(s3_folder, tmp_path):
    url, options = s3_folder.upload(tmp_path / "data").url, s3_folder.storage_options
    config = {"trainer": TRAINER, "model": {"data": dataset(url, storage_options=options), "address": "http://a/b?c=d"}}
    LightningCLI(Holder, args=["fit", "--config", json.dumps(config)])
    texts = saved_text(tmp_path / "lightning_logs")
    assert texts.keys() == {"config.yaml", "hparams.yaml", "checkpoint"}
    assert all(SECRET not in text and url in text and "b?c=d" in text for text in texts.values())


def test_a_trainer_that_has_run_no_hook_saves_no_secret(tmp_path):
    trainer = quiet_trainer()  # As the one that has only spawned the ranks.
    trainer.strategy.connect(Holder(storage_options={"token": SECRET}))
    trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt")["hyper_parameters"]["storage_options"] == {}
