"""How a dataset, loader or data module is written to a file, as when it is one of a model's hyperparameters."""

import copyreg
from collections.abc import Mapping
from typing import Any, SupportsIndex

import torch

from headrace.errors import HeadraceError
from headrace.storage.secrets import redacted

STORED = "_headrace_stored"
_PROTOCOL_OF_FILES = 2


class StoredByArguments:
    """`torch.save` and YAML get the class and its plain arguments, with no secrets. Nothing is opened until it is used.

    Those two ask for pickle's protocol 2. Workers, spawned ranks and `copy` ask for a later one, and get everything.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        is_public = cls.__module__ in ("headrace", "headrace.lightning", "headrace.lightning.standalone")
        if is_public and torch.__version__ >= "2.6":  # From there on, torch.load makes only classes that it knows.
            torch.serialization.add_safe_globals([cls])

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        state = self._headrace_to_store() if int(protocol) <= _PROTOCOL_OF_FILES and STORED not in vars(self) else None
        if state is None:
            return super().__reduce_ex__(protocol)
        stored, attributes = state
        arguments = {name: _redacted(name, each) for name, each in stored["arguments"].items() if each is not None}
        # A subclass may have kept a secret argument for itself. Its lists may be long, and are none of our business.
        kept = {name: each if isinstance(each, list) else redacted(each, name) for name, each in attributes.items()}
        kept[STORED] = stored | {"arguments": arguments}
        return copyreg.__newobj__, (type(self),), kept  # type: ignore[attr-defined]

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]] | None:
        """What `_headrace_restore` needs, with the constructor's "arguments" in it, and the user's own attributes."""
        raise NotImplementedError

    def _headrace_restore(self, stored: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _headrace_open_stored(self) -> None:
        if STORED not in vars(self):
            return
        before = dict(vars(self))
        try:
            self._headrace_restore(vars(self).pop(STORED))
        except HeadraceError as error:
            vars(self).clear()
            vars(self).update(before)
            raise HeadraceError(
                f"This {type(self).__name__} came from a checkpoint, which keeps neither secrets nor allow_pickle, and "
                f"can't be opened again. Make a new one, and pass it to load_from_checkpoint(). {error}"
            ) from error


def _redacted(name: str, value: Any) -> Any:
    is_samples = isinstance(value, list | tuple) and not any(isinstance(each, str) for each in value)
    return value if is_samples or name == "dataset" else redacted(value, name)
