"""`DataMonitor`, apart from its Lightning base class."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from headrace.arguments import whole_number
from headrace.compat.lightning import training_loaders
from headrace.errors import HeadraceError, warn
from headrace.loading.monitoring import Gauge
from headrace.loading.session import Session

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


class DataMonitorBase:
    """Logs how the training data is flowing, and says once which stage is to blame if training waits for it.

    Give it to a Trainer as a callback, where it logs every `log_every_n_steps`. In a loop of your own, use `watch`.
    `metrics` holds the latest values.

    Example:
        >>> from lightning import Trainer
        >>> from headrace.lightning.example import TinyLanguageModel
        >>> monitor, data = DataMonitor(), StreamingDataModule("documents", item_loader=TokensLoader(9), batch_size=4)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(max_steps=2, log_every_n_steps=2, callbacks=[monitor], **quiet)
        >>> trainer.fit(TinyLanguageModel(), datamodule=data)
        >>> int(monitor.metrics["data/tokens_seen"])
        72
    """

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        self._gauge: Gauge | None = None
        self._idle_since = 0.0
        self._logged_at = -1

    def watch(self, loader: Iterable[Any], logger: Any = None, *, every_n_steps: int = 50) -> Iterator[Any]:
        """Yields an epoch of a `StreamingDataLoader`, or of `loader.on(fabric)`.

        `logger` is a Fabric or any Lightning logger. It logs every 50 steps by default, as a Trainer does.

        Example:
            >>> monitor = DataMonitor()
            >>> batches = list(monitor.watch(StreamingDataLoader(StreamingDataset("rows"), 10), every_n_steps=5))
            >>> int(monitor.metrics["data/samples_seen"])
            100
        """
        every_n_steps = whole_number("every_n_steps", every_n_steps)
        if not self._follow(loader):
            raise HeadraceError(f"watch() takes a StreamingDataLoader, not a {type(loader).__name__}.")
        loggers = [] if logger is None else getattr(logger, "loggers", [logger])
        return self._watched(loader, loggers, every_n_steps)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._follow(training_loaders(trainer)[0]):
            warn("DataMonitor has nothing to report, because the training loader is not a StreamingDataLoader.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._follow(training_loaders(trainer)[0])

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._gauge:
            self._gauge.add_batch(time.perf_counter() - self._idle_since)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._log_if_due(trainer.loggers, trainer.global_step, trainer.log_every_n_steps)

    def _watched(self, loader: Iterable[Any], loggers: list[Any], every_n_steps: int) -> Iterator[Any]:
        gauge = self._gauge
        assert gauge is not None
        self._idle_since = time.perf_counter()
        for batch in loader:
            gauge.add_batch(time.perf_counter() - self._idle_since)
            yield batch
            self._log_if_due(loggers, gauge.session.position.step, every_n_steps)

    def _follow(self, loader: Any) -> bool:
        loader = getattr(loader, "loader", loader)  # Through a Trainer's feed, or `on(fabric)`.
        session = getattr(loader, "session", None)
        if not isinstance(session, Session):
            self._gauge = None
        elif self._gauge is None or self._gauge.session is not session:
            earlier, self._gauge = self._gauge, Gauge(session)
            self._gauge.bottleneck = earlier.bottleneck if earlier else None
        self._idle_since = time.perf_counter()
        return self._gauge is not None

    def _log_if_due(self, loggers: list[Any], step: int, every_n_steps: int) -> None:
        if self._gauge and step and every_n_steps and step % every_n_steps == 0 and step != self._logged_at:
            self.metrics, self._logged_at = self._gauge.read(), step
            for logger in loggers:
                logger.log_metrics(
                    self.metrics, step=step - 1
                )  # Lightning's own metrics of this step have that number.
        self._idle_since = time.perf_counter()
