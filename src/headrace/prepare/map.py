"""`map`: run a function that writes its own files."""

import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path, PosixPath
from typing import Any

from headrace.arguments import one_of, optional_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.errors import HeadraceError, warn
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.inputs.overlap import OutputArea
from headrace.prepare.output.destination import Destination
from headrace.prepare.output.job import Call
from headrace.prepare.output.journal import Journal
from headrace.prepare.running.calls import checked_inputs, digests_of, list_skipped
from headrace.prepare.running.tasks import Output, Seat, Work
from headrace.prepare.running.team import Execution, Stage, team_for
from headrace.storage.locations import Location
from headrace.storage.store import Store
from headrace.storage.stores.local import LocalStore, explained
from headrace.system.scratch import Scratch

MAX_UPLOAD_BYTES = 5_000_000_000


@with_litdata_arguments
def map(
    fn: Callable[..., Any],
    inputs: Iterable[Any],
    output_dir: Location,
    *,
    num_workers: int | None = None,
    batch_size: int | None = None,
    mode: str | None = None,
    on_error: str = "raise",
    executor: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Call `fn(input, output_dir)` for each input. After a kill or an error, the same call goes on where it stopped.

    Args:
        fn: Writes files into the `Path` that it is given. If it has a `device` parameter, that gets its worker's
            device, such as "cuda:1" or "cpu". An `nn.Module` is moved there.
        inputs: A list, a generator or a dataset. A `StreamingDataLoader` gives batches that hold each sample once.
        output_dir: A folder. For an `s3://` or `gs://` location, `fn` gets a scratch folder that is then uploaded.
        num_workers: By default one for each core, or for each GPU if `fn` uses them.
        batch_size: Give `fn` lists of this many inputs.
        mode: If an unfinished job has another `fn` or other inputs, "resume" keeps its finished work, and
            "overwrite" starts again. Neither deletes a file that `fn` wrote.
        on_error: As for `optimize`.
        executor: As for `optimize`.
        storage_options: For the client of `output_dir`'s store.
    """
    execution = Execution(num_workers=num_workers, executor=executor, on_error=on_error)
    batch_size = optional_number("batch_size", batch_size)
    one_of("mode", mode, (None, "overwrite", "resume"))
    output, checked = Destination.open(output_dir, storage_options), checked_inputs(fn, inputs)
    work = _FileWork(fn)
    call = Call(kind="map", mode=mode, digests=digests_of(fn, checked, batch_size))
    checked = OutputArea(output.store).refuse_inputs(checked, inputs)
    team, announce = team_for(output, call, execution), None
    with team.working():
        batches = _in_batches(checked, batch_size) if batch_size else checked
        records = team.run(Stage(name="fn", label="map", work=work, inputs=batches, skips=on_error == "skip"))
        if team.leads:
            announce = list_skipped(team.job, records)
    if announce:
        warn(announce)


def _in_batches(inputs: Inputs, size: int) -> Inputs:
    items = iter(inputs.items)
    batches = iter(lambda: list(islice(items, size)), [])
    if isinstance(inputs.items, Iterator):
        return replace(inputs, items=batches)
    return Inputs(list(batches), None if inputs.dataset is None else _Batches(inputs.dataset))


@dataclass(frozen=True)
class _Batches:
    dataset: Any

    def __getitem__(self, indices: list[int]) -> list[Any]:
        return [self.dataset[index] for index in indices]


class _FileWork(Work):
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._module = _module_behind(fn)
        self._takes_device = _takes_device(getattr(fn, "forward", fn) if self._module is not None else fn)
        self.wants_device = self._takes_device or self._module is not None

    def gpus(self) -> int:
        if not self.wants_device:
            return 0
        import torch

        return torch.cuda.device_count()

    def start(self, seat: Seat) -> None:
        device = "cpu"
        if gpus := self.gpus():
            import torch

            device = f"cuda:{seat.local_rank % gpus}"
            torch.cuda.set_device(device)
        if self._module is not None:
            self._module.to(device)
        if self._takes_device:
            self.fn = partial(self.fn, device=device)

    def output(self, journal: Journal, start: int, scratch: Callable[[], Scratch]) -> Output:
        return _Files(self.fn, journal.store, scratch)


def _module_behind(fn: Any) -> Any:
    """The `nn.Module` that `fn` is, or is a method of."""
    torch = sys.modules.get("torch")
    owner = getattr(fn, "__self__", fn)
    return owner if torch is not None and isinstance(owner, torch.nn.Module) else None


def _takes_device(fn: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions have none.
        return False
    # A device that functools.partial has set is the user's choice.
    takes = "device" in signature.parameters and "device" not in getattr(fn, "keywords", ())
    try:
        signature.bind(None, None, **({"device": None} if takes else {}))
    except TypeError as error:
        raise HeadraceError(f"map calls fn(input, output_dir), which this fn can't take: {error}.") from None
    return takes


class _Folder(PosixPath):
    """LitData gives `fn` a str, so its scripts write `output_dir + "/name"`."""

    def __add__(self, text: str) -> str:
        return str(self) + text


class _Files(Output):
    def __init__(self, fn: Callable[..., Any], store: Store, scratch: Callable[[], Scratch]) -> None:
        super().__init__()
        self._fn, self._store, self._scratch = fn, store, scratch

    def add(self, number: int, item: Any) -> None:
        if isinstance(self._store, LocalStore):
            self._call(item, self._store.root)
            return
        folder = Path(tempfile.mkdtemp(dir=self._scratch().path))
        try:
            self._call(item, folder)
            files = list(LocalStore(folder).list())
            if large := [file.name for file in files if file.size > MAX_UPLOAD_BYTES]:
                raise HeadraceError(f"{large[0]!r} is larger than {MAX_UPLOAD_BYTES:,} bytes. Write it in parts.")
            for file in files:
                with explained("read", folder / file.name):
                    content = (folder / file.name).read_bytes()
                self.uploads.start(file.size, self._store.write, file.name, content)
        finally:
            with suppress(OSError):
                shutil.rmtree(folder)

    def _call(self, item: Any, folder: Path) -> None:
        result = self._fn(item, _Folder(folder))
        if inspect.isgenerator(result):  # Its body would never run.
            for _ in result:
                pass
