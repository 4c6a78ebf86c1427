"""Every sample counts once, on any number of ranks."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics import SumMetric
from torchmetrics.classification import BinaryAccuracy

from headrace import CombinedStreamingDataset, StreamingDataModule, StreamingDataset
from tests.samples import write
from tests.topology.ranks import on_ranks, outcome_of
from tests.training import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Scorer(L.LightningModule):
    """Its buffers make DDP talk to the other ranks."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)
        self.accuracies = torch.nn.ModuleList(BinaryAccuracy() for _ in range(2))
        self.sums = torch.nn.ModuleList(SumMetric() for _ in range(2))
        self.sizes = set()

    def training_step(self, batch):
        return self.norm(batch["id"][:, None].float()).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.sizes.add(len(batch["id"]))
        ids = batch["id"][batch["sample_mask"]] if "sample_mask" in batch else batch["id"]
        if len(ids):
            self.accuracies[dataloader_idx].update((ids % 7 == 0).long(), torch.ones_like(ids))
            self.sums[dataloader_idx].update(ids)
        for name, metrics in (("accuracy", self.accuracies), ("sum", self.sums)):
            self.log(f"{name}{dataloader_idx}", metrics[dataloader_idx], add_dataloader_idx=False, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.pairs, self.at_the_end = [], None

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        self.pairs += zip(batch_indices, prediction.tolist(), strict=False)  # Padding has no index.

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.at_the_end = [index for batch in batch_indices[0] for index in batch]


def numbered(folder, count, first=0):
    return write(folder, [{"id": number} for number in range(first, first + count)])


def scores(count, number=0):
    return {f"accuracy{number}": len(range(0, count, 7)) / count, f"sum{number}": sum(range(count))}


def evaluate(devices, call="validate", **options):
    trainer, model = quiet_trainer(devices=devices, max_epochs=2, num_sanity_val_steps=2), Scorer()
    extra = {} if call == "fit" else {"verbose": False}
    getattr(trainer, call)(model, datamodule=StreamingDataModule(**{"num_workers": 0} | options), **extra)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}, sorted(model.sizes)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 8}, {"batch_size": 100, "num_workers": 1}, {"batch_size": 111}, {"global_batch_size": 999}],
    ids=str,
)
def test_1001_samples_on_three_ranks_give_the_value_on_one_device(options, tmp_path):
    data = numbered(tmp_path, 1001)
    alone = evaluate(1, val=data, **options)[0]
    assert alone == pytest.approx(scores(1001), rel=1e-7)
    for outcome in on_ranks(3, outcome_of, lambda: evaluate(3, val=data, **options)[0]):
        assert outcome == {"value": alone, "error": None, "warnings": []}


@pytest.mark.parametrize(("call", "split"), [("fit", "val"), ("test", "test")])
def test_several_sets(call, split, tmp_path):
    sets = [numbered(tmp_path / "a", 101), numbered(tmp_path / "b", 13)]
    for values, _ in on_ranks(3, lambda: evaluate(3, call, train=sets[0], batch_size=4, **{split: sets})):
        assert values == pytest.approx(scores(101) | scores(13, 1), rel=1e-7)


@pytest.mark.parametrize(("count", "batch_size"), [(101, 8), (10, 1), (2, 4)])
def test_pad_last_gives_one_shape_and_the_exact_value(count, batch_size, tmp_path):
    data = numbered(tmp_path, count)
    for outcome in on_ranks(3, outcome_of, lambda: evaluate(3, val=data, batch_size=batch_size, pad_last=True)):
        assert (outcome["error"], outcome["warnings"]) == (None, [])
        assert outcome["value"] == [pytest.approx(scores(count), rel=1e-7), [batch_size]]


class Averager(Scorer):
    """Logs plain numbers, and keeps a list, as most models do."""

    def __init__(self, on_step=False):
        super().__init__()
        self.on_step, self.seen = on_step, []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.norm(batch["id"][:, None].float())
        self.seen += batch["id"].tolist() if not self.trainer.sanity_checking else []
        for name, value in (("one", 1.0), ("mean", batch["id"].float().mean())):
            self.log(name, value, sync_dist=True, on_step=self.on_step, on_epoch=True)

    test_step = validation_step


def average(devices, call, model, **options):
    trainer = quiet_trainer(devices=devices, max_epochs=1, num_sanity_val_steps=2)
    getattr(trainer, call)(model, datamodule=StreamingDataModule(num_workers=0, **options))
    return {name: float(value) for name, value in trainer.callback_metrics.items()}, model.seen


@pytest.mark.parametrize(
    ("count", "devices", "size", "call"),
    [(21, 2, 4, "validate"), (1001, 3, 8, "test"), (5, 2, 1, "validate"), (4, 3, 1, "fit"), (3, 2, 1, "fit")],
)
def test_a_logged_mean_is_that_of_one_device(count, devices, size, call, tmp_path):
    data = numbered(tmp_path, count)
    splits = {"train": numbered(tmp_path / "train", 12), "val": data, "test": data}
    outcomes = on_ranks(
        devices, lambda: average(devices, call, Averager(), batch_size=2, eval_batch_size=size, **splits)
    )
    assert [values for values, _ in outcomes] == [{"one": 1, "mean": pytest.approx((count - 1) / 2)}] * devices
    assert sorted(id_ for _, seen in outcomes for id_ in seen) == list(range(count))


def test_several_sets_that_the_ranks_do_not_divide(tmp_path):
    sets = [numbered(tmp_path / str(count), count) for count in (5, 3)]
    for values, _ in on_ranks(2, lambda: average(2, "validate", Averager(), val=sets, batch_size=1)):
        assert (values["mean/dataloader_idx_0"], values["mean/dataloader_idx_1"]) == (2, 1)


@pytest.mark.parametrize(
    ("count", "on_step", "cause"),
    [(10, True, "each step talks to the other ranks"), (2, False, "a rank that had none")],
)
def test_a_repeat_that_cannot_be_kept_out_of_a_metric_is_refused(count, on_step, cause, tmp_path):
    data = numbered(tmp_path, count)
    for outcome in on_ranks(3, outcome_of, lambda: average(3, "validate", Averager(on_step), val=data, batch_size=1)):
        assert cause in outcome["error"]
        assert "pad_last=True" in outcome["error"]


def predict(devices, data, **options):
    writer = Writer()
    trainer = quiet_trainer(devices=devices, callbacks=[writer])
    batches = trainer.predict(Scorer(), StreamingDataModule(predict=data, **{"num_workers": 0} | options))
    assert writer.at_the_end == [index for index, _ in writer.pairs]
    return torch.cat(batches).tolist(), writer.pairs


@pytest.mark.parametrize(
    "options", [{"batch_size": 8, "num_workers": 1}, {"batch_size": 1}, {"batch_size": 8, "pad_last": True}], ids=str
)
def test_predict_gives_each_sample_once_with_its_index(options, tmp_path):
    data = numbered(tmp_path, 100, first=500)
    outcomes = on_ranks(3, outcome_of, lambda: predict(3, data, **options))
    assert [(each["error"], each["warnings"]) for each in outcomes] == [(None, [])] * 3
    assert sorted(pair for each in outcomes for pair in each["value"][1]) == [[n, 500 + n] for n in range(100)]
    if "pad_last" not in options:
        assert sorted(id_ for each in outcomes for id_ in each["value"][0]) == list(range(500, 600))


@pytest.mark.parametrize("count", [1, 5])
def test_predict_repeats_nothing_under_a_subclass_of_ddp_or_with_fewer_samples_than_ranks(count, tmp_path):
    class Own(DDPStrategy):
        pass

    def rank():
        trainer = quiet_trainer(devices=2, strategy=Own(), callbacks=[Writer()])
        batches = trainer.predict(Scorer(), StreamingDataModule(predict=data, batch_size=1, num_workers=0))
        return [id_ for batch in batches for id_ in batch.tolist()]

    data = numbered(tmp_path, count)
    assert sorted(id_ for ids in on_ranks(2, rank) for id_ in ids) == list(range(count))


def test_indices_run_on_through_concatenated_datasets(tmp_path):
    parts = [StreamingDataset(numbered(tmp_path / str(first), 5, first)) for first in (0, 5)]
    assert predict(1, CombinedStreamingDataset(parts), batch_size=3)[1] == [(n, n) for n in range(10)]
