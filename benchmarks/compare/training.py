"""A real Trainer whose step takes a fixed time, so that whatever else a step takes is Lightning's or the loader's."""

import time
from collections.abc import Iterable
from typing import Any

import lightning as L
import torch

from benchmarks.compare.data import Data
from tests.training import quiet_trainer

STEP_SECONDS = 0.005
WARM_UP_STEPS = 20


class Waiting(L.LightningModule):
    """Its step sleeps, as one does that waits for an accelerator."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seconds, self.times, self.last = seconds, [], None

    def training_step(self, batch: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        self.last = batch
        if len(self.times) > WARM_UP_STEPS and self.times[-1] - self.times[WARM_UP_STEPS] > self.seconds:
            self.trainer.should_stop = True
        time.sleep(STEP_SECONDS)
        return self.weight * batch[0, 0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def steps_a_second(data: Data, loader: Iterable[Any], seconds: float) -> float:
    model = Waiting(seconds)
    quiet_trainer(max_epochs=1).fit(model, loader)
    data.check(model.last)
    times = model.times[WARM_UP_STEPS:]
    return (len(times) - 1) / (times[-1] - times[0])
