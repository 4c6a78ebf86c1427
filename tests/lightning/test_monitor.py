import csv
import logging
import time
from contextlib import ExitStack

import lightning as L
import numpy as np
import pytest
from lightning.fabric.loggers import CSVLogger as FabricCSVLogger
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    DataMonitor,
    HeadraceError,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    TokensLoader,
)
from tests.samples import write
from tests.storage.web import WebServer, serve_file
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Model(Recorder):
    def training_step(self, batch, batch_idx):
        if self.hook:
            self.hook()
        return self.weight.sum()


class SlowToPass:
    def __reduce__(self):
        return time.sleep, (0.02,)


def slow_download(folder, stack):
    def serve(handler):
        time.sleep(0.1)
        serve_file(folder, handler)

    write(folder, [np.zeros(12_000)] * 500, chunk_bytes=10**8)
    server = stack.enter_context(WebServer(serve))
    return {"train": server.url, "max_cache_size": 1, "batch_size": 1}


def slow_decode(folder, stack):
    return {"train": write(folder, [{"words": [["word"]] * 30_000}] * 8), "collate_fn": len}


def slow_transform(folder, stack):
    return {"train": write(folder, range(64)), "train_transform": lambda number: time.sleep(0.02) or number}


def slow_hand_over(folder, stack):
    return {"train": write(folder, range(64)), "collate_fn": lambda _: [SlowToPass()], "num_workers": 1}


def rows_of(logger):
    with open(logger.experiment.metrics_file_path) as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def fit(model, data, **options):
    monitor = DataMonitor()
    quiet_trainer(max_epochs=-1, max_time={"seconds": 60}, log_every_n_steps=2, callbacks=[monitor], **options).fit(
        model, data
    )
    return monitor


@pytest.mark.parametrize(
    ("stage", "slowed", "workers"),
    [
        ("download", slow_download, 0),
        ("download", slow_download, 1),
        ("decode", slow_decode, 0),
        ("transform", slow_transform, 0),
        ("transform", slow_transform, 2),
        ("hand-over", slow_hand_over, 1),
    ],
)
def test_the_slow_stage_is_named_once(stage, slowed, workers, tmp_path, caplog):
    def stop_a_while_after_the_verdict():
        if verdicts := [each for each in caplog.records if "waits for data" in each.message]:
            model.trainer.should_stop = time.time() > verdicts[0].created + 1.2

    model, logger = Model(stop_a_while_after_the_verdict), CSVLogger(tmp_path / "logs")
    with ExitStack() as stack, caplog.at_level(logging.WARNING, "headrace"):
        options = {"batch_size": 2, "num_workers": workers} | slowed(tmp_path / "data", stack)
        fit(model, StreamingDataModule(**options), logger=logger)
    (message,) = [each for each in caplog.messages if "waits for data" in each]
    assert f"The slowest stage is {stage}." in message
    rows = rows_of(logger)
    assert any(row["data/download_mb_per_second"] > 0 for row in rows) == (stage == "download")
    assert any(row["data/cache_hit_share"] < 1 for row in rows) == (stage == "download")


def test_a_slow_model_blames_no_stage_and_the_figures_reach_the_logger(tmp_path, caplog):
    def source(name, blocks):
        return StreamingDataset(
            write(tmp_path / f"{blocks}", [np.arange(16 * blocks)]), item_loader=TokensLoader(16), name=name
        )

    data = StreamingDataModule([source("web/en", 400), source(None, 10)], weights=[3, 1], batch_size=4, num_workers=0)
    logger, began = CSVLogger(tmp_path), time.perf_counter()
    with caplog.at_level(logging.WARNING, "headrace"):
        fit(Model(lambda: time.sleep(0.1)), data, max_steps=20, logger=logger)
    slowest_rate = 80 / (time.perf_counter() - began)
    assert not caplog.messages
    rows = rows_of(logger)
    assert [row["step"] for row in rows] == list(range(1, 20, 2))
    assert slowest_rate * 0.8 < np.median([row["data/samples_per_second"] for row in rows]) <= 40
    assert np.median([row["data/wait_share"] for row in rows]) < 0.2
    assert rows[-1]["data/tokens_per_second"] == pytest.approx(16 * rows[-1]["data/samples_per_second"])
    assert (rows[-1]["data/passes/web_en"], rows[-1]["data/passes/source_1"]) == pytest.approx((60 / 400, 2), rel=0.11)


def test_watch_does_the_same_in_a_fabric_loop(tmp_path):
    dataset = StreamingDataset(write(tmp_path / "data", range(40)), transform=lambda n: 1 / (n - 7), on_error="replace")
    logger = FabricCSVLogger(tmp_path)
    fabric, monitor = L.Fabric(accelerator="cpu", devices=1, loggers=logger), DataMonitor()
    loader = StreamingDataLoader(CombinedStreamingDataset([dataset]), 4).on(fabric)
    assert [len(list(monitor.watch(loader, fabric, every_n_steps=5))) for _ in range(2)] == [10, 10]
    assert [row["data/passes/source_0"] for row in logger.experiment.metrics] == [0.5, 1, 1.5, 2]
    assert monitor.metrics["data/replaced_samples"] == 2
    with pytest.raises(HeadraceError, match="takes a StreamingDataLoader"):
        monitor.watch(DataLoader(range(3)))


def stuck_transform(number):
    time.sleep(3.5 * (number == 5))
    return number


@pytest.mark.parametrize("workers", [0, 2])
def test_the_watchdog_names_the_sample_and_shows_the_stack(workers, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("headrace.loading.making.watchdog.OVERDUE_SECONDS", 1)
    loader = StreamingDataLoader(
        StreamingDataset(write(tmp_path, range(8)), transform=stuck_transform), 2, num_workers=workers
    )
    with caplog.at_level(logging.WARNING, "headrace"):
        assert len(list(loader)) == 4
    (report,) = caplog.messages
    for part in ("Still waiting for rank 0's batch of step 2", f"sample 5 of {tmp_path}", "in stuck_transform"):
        assert part in report


def test_the_watchdog_names_the_object_and_retries_are_counted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("headrace.loading.making.watchdog.OVERDUE_SECONDS", 1)

    def serve(handler):
        if handler.path.endswith(".chunk") and (len(refused) < 3 or not caplog.messages):
            refused.append(handler.path)
            return handler.send_error(503)
        return serve_file(tmp_path, handler)

    write(tmp_path, range(8))
    monitor, refused = DataMonitor(), []
    with WebServer(serve) as server, caplog.at_level(logging.WARNING, "headrace"):
        list(monitor.watch(StreamingDataLoader(StreamingDataset(server.url), 2, num_workers=1), every_n_steps=1))
    assert f"Trying to read {server.url}/part0-0.chunk" in caplog.messages[0]
    assert monitor.metrics["data/retries"] >= 3
