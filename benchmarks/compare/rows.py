"""What is compared with what."""

from dataclasses import dataclass, replace

PEERS = ("LitData", "Mosaic", "HF datasets", "WebDataset", "Zephon")
_ON_S3 = ("LitData", "Mosaic", "WebDataset", "Zephon")
_MODES_WITH_WORKERS = {"LitData": ("processes", "threads", "iceoryx2"), "Zephon": ("threads", "processes")}


@dataclass(frozen=True)
class Job:
    """One library doing one thing. Rows that have a job in common share its trials."""

    data: str
    workers: int
    code: str = ""
    """A "transform" that does nothing, the same "unseeded", a "batch" transform, "boundaries", or the "recipe"."""
    start: str = "warm"
    """"warm": in the page cache. "fresh": as written. "cold": not in the page cache. "s3": in MinIO. Or "write"."""
    trainer: bool = False
    library: str = "headrace"
    mode: str = ""

    @property
    def label(self) -> str:
        return f"{self.library} ({self.mode})" if self.mode else self.library

    @property
    def measure(self) -> str:
        """The rate that the job is judged by."""
        return "later" if self.start == "warm" else "first"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    ours: Job
    target: float | None = None
    peers: tuple[str, ...] = PEERS
    reference: tuple[str, Job] | None = None
    """What the ratio is to, if not to the fastest peer."""
    limit: bool = False

    def peer_jobs(self) -> list[Job]:
        # No peer seeds each sample, and each decodes images in its own way.
        job = replace(self.ours, code={"unseeded": "transform", "recipe": ""}.get(self.ours.code, self.ours.code))
        modes = _MODES_WITH_WORKERS if job.workers and job.start != "write" else {}
        return [replace(job, library=peer, mode=mode) for peer in self.peers for mode in modes.get(peer, [""])]

    def other_jobs(self) -> dict[str, Job]:
        jobs = {"headrace": self.ours}
        if self.reference:
            jobs["reference"] = self.reference[1]
        code = "transform" if self.ours.code == "unseeded" else self.ours.code  # Older releases always seed.
        jobs["baseline"] = replace(self.ours, library="baseline", code=code)
        return jobs | ({"limit": replace(self.ours, library="limit")} if self.limit else {})


def _transformed(data: str, title: str, workers: int, seeded: float | None, unseeded: float | None) -> list[Row]:
    name, job = f"{data}-{workers}", Job(data, workers, "transform")
    title = f"{title} with a transform, {workers} workers"
    return [
        Row(f"{name}-transform", title, job, seeded),
        Row(f"{name}-unseeded", f"{title}, unseeded", replace(job, code="unseeded"), unseeded),
    ]


def _plain(data: str, title: str, workers: int, target: float | None) -> list[Row]:
    name, job = f"{data}-{workers}", Job(data, workers)
    batched = f"{title} with a batch transform, {workers} workers"
    return [
        Row(name, f"{title}, {workers} workers", job, target, limit=not workers),
        Row(f"{name}-batch", batched, replace(job, code="batch"), 0.8, (), ("without it", job)),
    ]


def _boundaries(workers: int) -> Row:
    job, title = Job("documents", workers), f"Token blocks with boundaries, {workers} workers"
    return Row(f"documents-{workers}", title, replace(job, code="boundaries"), 0.5, (), ("without them", job))


def _writing(data: str, title: str, peers: tuple[str, ...] = PEERS[:-1]) -> Row:
    return Row(f"write-{data}", f"Writing {title}", Job(data, 2, start="write"), 1.5, peers, limit=True)


_TRAINED = Job("tokens", 2, "transform", trainer=True)
READING = (
    *_transformed("tokens", "Token blocks", 0, 0.5, 1.5),
    *_transformed("tokens", "Token blocks", 2, 1.2, 2),
    *_transformed("dicts", "Small dicts", 0, 1, 2),
    *_transformed("dicts", "Small dicts", 2, None, None),
    Row(
        "dicts-scaling",
        "Small dicts with a transform, 2 workers against none",
        Job("dicts", 2, "transform"),
        1.5,
        (),
        ("0 workers", Job("dicts", 0, "transform")),
    ),
    Row("imagenet", "ImageNet, each library's own recipe", Job("imagenet", 2, "recipe"), 1.2),
    Row("imagenet-usual", "ImageNet, torchvision's transforms in all", Job("imagenet", 2)),
    Row("clips-s3", "8 video frames from MinIO", Job("clips", 2, start="s3"), 1, ("LitData", "WebDataset", "Zephon")),
    *_plain("tokens", "Token blocks", 0, 5),
    *_plain("tokens", "Token blocks", 2, 2.5),
    *_plain("dicts", "Small dicts", 0, None),
    *_plain("dicts", "Small dicts", 2, None),
    _boundaries(0),
    _boundaries(2),
    Row("bytes-0", "110 kB samples, 0 workers", Job("bytes", 0), 0.8),
    Row("bytes-2", "110 kB samples, 2 workers", Job("bytes", 2), 1),
    Row("bytes-s3", "110 kB samples from MinIO", Job("bytes", 2, start="s3"), 1.3, _ON_S3),
    Row("tensors", "Batches of 38 MB, 1 worker", Job("tensors", 1), 4, ("torch",)),
    Row(
        "trainer",
        "Steps of a Trainer",
        _TRAINED,
        reference=("batches from RAM", replace(_TRAINED, library="limit")),
    ),
    Row("tokens-s3", "Token blocks from MinIO", Job("tokens", 2, start="s3"), None, _ON_S3),
    Row("tokens-cold", "Token blocks, cold page cache", Job("tokens", 0, start="cold"), None, ("LitData",)),
    Row("tokens-zstd", "Token blocks in zstd", Job("tokens-zstd", 0, start="fresh"), None, ("LitData", "Mosaic")),
    Row("images", "JPEGs stored as images, cropped", Job("images", 2)),
    Row("jpegs", "JPEGs stored as bytes, cropped", Job("jpegs", 2), limit=True),
)
WRITING = (
    _writing("tokens", "token blocks"),
    _writing("tokens-zstd", "token blocks in zstd", ("LitData", "Mosaic")),
    _writing("dicts", "small dicts"),
    _writing("bytes", "110 kB samples"),
    _writing("jpegs", "JPEGs as bytes"),
    _writing("images", "JPEGs as images"),
    _writing("video", "8 video frames", ("LitData", "WebDataset")),
)
ROWS = {row.name: row for row in (*READING, *WRITING)}
