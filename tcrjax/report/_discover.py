"""The page of concepts that were found without labels."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from tcrjax.search import Discovery, discovery_table

from ._page import drawing, render
from ._topology import diagram_figure, merge_tree_figure

THUMBNAIL = 160, 160


@drawing()
def discovery_page(
    summary: dict[str, Any], found: Discovery, examples: Mapping[str, Sequence[tuple[int, Any]]]
) -> str:
    """`examples` has each concept's top rows: their numbers, and a text or a Pillow image."""
    return render(
        "discovery.html",
        summary=summary,
        scores=discovery_table(summary),
        examples=examples,
        thumbnail=_thumbnail,
        diagram=diagram_figure({"": found.described}, summary["unit"]),
        merge_tree=merge_tree_figure({"": found.described}, summary["unit"]),
    )


def _thumbnail(picture: Any) -> str:
    """Only pixels reach the page, and none of the file's own bytes."""
    picture.thumbnail(THUMBNAIL)
    picture.save(file := io.BytesIO(), "jpeg", quality=90, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
