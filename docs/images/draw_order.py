"""Draws order.svg from the real order: `python docs/images/draw_order.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from headrace.order.shuffle import ResolvedShuffle, Shuffler

COUNT, GRAIN, STEP = 48, ResolvedShuffle(run=3, lanes=4, window=2, by_units=False), 8

stream = Shuffler(COUNT, GRAIN).indices(np.arange(COUNT), np.full(COUNT, 3, np.uint64))
rows = {
    "Stored order, in runs of 3 samples": (np.arange(COUNT), GRAIN.run),
    "Runs shuffled, cut into 4 lanes, and mixed inside windows of 2 runs": (
        stream.reshape(-1, GRAIN.lanes).T.ravel(),
        COUNT // GRAIN.lanes,
    ),
    "Positions take from the lanes in turn. A step is the next 8": (stream, STEP),
}
colours = plt.get_cmap("tab20")
plt.rcParams["svg.fonttype"] = "none"
figure, panels = plt.subplots(len(rows), figsize=(11, 2.7), layout="constrained")
for axes, (title, (samples, group)) in zip(panels, rows.items(), strict=True):
    places = np.arange(COUNT) + np.arange(COUNT) // group * 5 / (COUNT // group - 1)
    axes.bar(places, 1, 0.94, color=colours(samples // GRAIN.run), alpha=0.6)
    for place, sample in zip(places, samples, strict=True):
        axes.text(place, 0.5, str(sample), ha="center", va="center", fontsize=8)
    axes.set(xlim=(-0.6, COUNT + 4.6), ylim=(0, 1.1))
    axes.set_title(title, loc="left", fontsize=10)
    axes.axis("off")
figure.savefig(Path(__file__).with_name("order.svg"), metadata={"Date": None})
