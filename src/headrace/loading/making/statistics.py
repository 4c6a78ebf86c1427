"""What one loader has handed out, and where its time went."""

from collections import defaultdict

from headrace.datasets.samples import ReplacementCount
from headrace.errors import warn
from headrace.loading.making.batches import Report

STAGES = ("download", "decode", "transform", "hand-over")


class Statistics:
    def __init__(self) -> None:
        self.replacements = ReplacementCount()
        self.waited = 0.0
        """The seconds for which the loader has kept its consumer waiting."""
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """For each stage. Workers work side by side, so each one's time counts as a share."""
        self._has_warned = False

    def add(self, report: Report, processes: int = 1) -> None:
        for stage, spent in report.seconds.items():
            self.seconds[stage] += spent / processes
        self.replacements.add(0, report.replaced)
        if report.has_drawn_unseeded and not self._has_warned:
            self._has_warned = True
            warn(
                "A transform or __getitem__ draws random numbers, and seed_samples=False leaves them unseeded. They "
                "will differ after a resume and on another topology. Draw from get_sample_info().rng, or leave "
                "seed_samples out."
            )
