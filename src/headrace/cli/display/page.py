"""Samples as one HTML page that needs no other file, and can run no script."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.cli.display.previews import Preview, picture_of
from headrace.cli.display.terminal import plain
from headrace.errors import brief

_THUMBNAIL_PIXELS = 512
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --quiet: light-dark(#59616b, #a2aab3) }
body { font: 15px/1.45 system-ui, sans-serif; margin: 24px }
h1 { font-size: 20px; overflow-wrap: anywhere }
main { display: grid; gap: 16px; align-items: start;
       grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)) }
main.pictures { grid-template-columns: repeat(auto-fill, minmax(min(100%, 260px), 1fr)) }
article { border: 1px solid var(--line); border-radius: 8px; padding: 12px 14px; min-width: 0 }
h2 { font-size: 14px; margin: 0; padding-bottom: 8px; border-bottom: 1px solid var(--line); overflow-wrap: anywhere }
dl, dd { margin: 0 }
dt { margin-top: 8px; font-size: 13px; font-weight: 600; overflow-wrap: anywhere }
dt span { font-weight: 400; color: var(--quiet) }
pre { font: 13px/1.4 ui-monospace, monospace; margin: 2px 0 0; max-height: 26em; overflow: auto;
      white-space: pre-wrap; overflow-wrap: anywhere }
img { display: block; margin-top: 4px; min-width: 128px; max-width: 100%; max-height: 400px; object-fit: contain }
"""


def page(title: str, samples: Sequence[tuple[str, Sequence[Preview]]]) -> str:
    cards = "\n".join(
        f"<article><h2>{_text(heading)}</h2><dl>{''.join(map(_field, fields))}</dl></article>"
        for heading, fields in samples
    )
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n<h1>{_text(title)}</h1>\n"
        f'<main class="{"pictures" if "<img " in cards else "text"}">\n{cards}\n</main>\n</html>\n'
    )


def _text(text: str) -> str:
    return html.escape(plain(text))


def _field(field: Preview) -> str:
    text = field.text
    try:
        if (picture := picture_of(field.value)) is not None:
            return f'{_label(field)}<dd><img alt="{_text(field.kind)}" src="{_data_url(picture)}"></dd>'
    except Exception as error:  # A broken image may be just what its owner is looking for.
        text = f"This image can't be decoded: {brief(error)}"
    lines = "\n".join(_text(line) for line in text.expandtabs(4).split("\n"))
    return f'{_label(field)}<dd><pre dir="auto">\n{lines}</pre></dd>'


def _label(field: Preview) -> str:
    return f"<dt><bdi>{_text(field.name)}</bdi> <span>{_text(field.kind)}</span></dt>"


def _data_url(image: Any) -> str:
    """Always encoded anew, so that no stored byte reaches the browser."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Depth maps and the like: converting would clip them to white.
        levels = np.nan_to_num(np.asarray(image, np.float64))
        image = Image.fromarray(((levels - levels.min()) * 255 / (np.ptp(levels) or 1)).astype(np.uint8))
    see_through = "A" in image.getbands() or "transparency" in image.info
    small = image.convert("RGBA" if see_through else "RGB")
    small.info = {}
    small.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    kind = "png" if see_through or max(small.size) <= _THUMBNAIL_PIXELS // 4 else "jpeg"
    small.save(file := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
