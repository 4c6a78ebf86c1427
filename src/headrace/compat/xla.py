"""torch_xla's private names. Nothing here imports it or starts its runtime: either would stop a later spawn."""

import sys
import threading
from typing import Any


def is_running() -> bool:
    core = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    return "torch_xla.runtime" in sys.modules and bool(getattr(core, "_xla_runtime_is_initialized", bool)())


def is_spmd() -> bool:
    return is_running() and bool(sys.modules["torch_xla.runtime"].is_spmd())


def has_replicas() -> bool:
    """Asking for the world's size before this is true would fix it at 1."""
    return bool(sys.modules["torch_xla"]._XLAC._xla_get_replication_devices_count())


def ordinal_of(device: Any) -> int:
    return int(sys.modules["torch_xla"]._XLAC._xla_get_device_ordinal(str(device)))


class DeviceLoaderThread:
    """The thread in which XLA's `MpDeviceLoader` reads ahead."""

    def __init__(self, parallel_loader: Any) -> None:
        self._errors = parallel_loader._exception_queue
        self.device, self.input_sharding = parallel_loader._devices[0], parallel_loader._input_sharding

    def report(self, error: Exception) -> None:
        """Have the training loop raise this. An error in the thread would only end the epoch early."""
        self._errors.put(error)


def device_loader_thread() -> DeviceLoaderThread | None:
    """This thread, if it is one of those."""
    owner = getattr(getattr(threading.current_thread(), "_target", None), "__self__", None)
    is_loader = type(owner).__module__.startswith("torch_xla.") and hasattr(owner, "_devices")
    return DeviceLoaderThread(owner) if is_loader else None


def unwrapped(loader: Any) -> tuple[Any, Any]:
    """What an `MpDeviceLoader` reads, and its `input_sharding`. Any other loader comes back as it is."""
    if not any(kind.__name__ == "MpDeviceLoader" for kind in type(loader).__mro__):
        return loader, None
    return loader._loader, loader._parallel_loader_kwargs.get("input_sharding")


def stop_threads(device_loader: Any) -> None:
    if device_loader._parallel_loader is not None:
        device_loader._parallel_loader.close()
