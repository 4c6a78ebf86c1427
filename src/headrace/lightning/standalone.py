"""The Trainer's side of headrace, for users of `pytorch_lightning`. Each Trainer accepts only its own base classes."""

from pytorch_lightning import Callback, LightningDataModule

from headrace.lightning.callback import ExactResumeBase
from headrace.lightning.datamodule import DataModuleBase
from headrace.lightning.monitor import DataMonitorBase

__all__ = ["DataMonitor", "StreamingDataModule", "callbacks"]


class ExactResume(ExactResumeBase, Callback):  # type: ignore[misc]
    pass


class StreamingDataModule(DataModuleBase, LightningDataModule):  # type: ignore[misc]
    __doc__ = DataModuleBase.__doc__
    _callback_type = ExactResume


class DataMonitor(DataMonitorBase, Callback):  # type: ignore[misc]
    __doc__ = DataMonitorBase.__doc__


def callbacks() -> list[Callback]:
    """The callback that keeps loaders' positions, for a Trainer from `pytorch_lightning`."""
    return [ExactResume()]
