"""Every way by which a user's files become samples."""

from pathlib import Path

from headrace import StreamingDataLoader, StreamingDataset, optimize
from headrace.cli import main


def command(*arguments):
    workers = [] if "parquet" in arguments else ["--num-workers", "0"]
    assert main([*map(str, arguments), *workers]) == 0
    return arguments[2]


def _storable(sample):
    """`optimize` stores no `Decimal` or `UUID`, and says so. A user's function makes them text."""
    if isinstance(sample, dict):
        return {key: _storable(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return type(sample)(map(_storable, sample))
    return str(sample) if type(sample).__name__ in ("Decimal", "UUID") else sample


def _optimized(source, output):
    optimize(_storable, StreamingDataset(source), output, num_workers=0)
    return output


ROUTES = {
    "in place": lambda source, output: source,
    "optimize()": _optimized,
    "headrace optimize": lambda source, output: command("optimize", source, output),
    "convert": lambda source, output: command("convert", source, output),
    "export": lambda source, output: command("convert", source, output, "--to", "parquet"),
}


def by_every_route(source, scratch, *, but=()):
    """For each route, the dataset that it gives."""
    routes = {name: route for name, route in ROUTES.items() if name not in but}
    return {name: StreamingDataset(route(source, Path(scratch, name))) for name, route in routes.items()}


def one_batch(dataset, **options):
    return next(iter(StreamingDataLoader(dataset, batch_size=len(dataset), **options)))
