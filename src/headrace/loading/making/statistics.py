"""What one loader has handed out, and where its time went."""

from collections import defaultdict
from collections.abc import Mapping

from headrace.datasets.samples import ReplacementCount

STAGES = ("download", "decode", "transform", "hand-over")


class Statistics:
    def __init__(self) -> None:
        self.replacements = ReplacementCount()
        self.waited = 0.0
        """The seconds for which the loader has kept its consumer waiting."""
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """For each stage. Workers work side by side, so each one's time counts as a share."""

    def add_seconds(self, seconds: Mapping[str, float], processes: int = 1) -> None:
        for stage, spent in seconds.items():
            self.seconds[stage] += spent / processes
