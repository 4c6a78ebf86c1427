"""headrace's ImageNet recipe, taken from the manual so that what is timed is what users are told to run."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[2] / "docs" / "images.md"


def from_the_manual() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The transform and the batch transform, which the page's first example defines."""
    names: dict[str, Any] = {}
    exec(re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[0], names)
    return (
        lambda sample: {**sample, "data": names["crop_and_flip"](sample["data"])},
        lambda batch: {**batch, "data": names["normalize"](batch["data"])},
    )
