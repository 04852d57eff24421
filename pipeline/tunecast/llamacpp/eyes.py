"""Gives llama-server a projector, and the images that a prompt's ids name."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tunecast.store.content import Content
from tunecast.vision.album import encoded
from tunecast.vision.sight import Sight

MARKER = f"<__media_{secrets.token_hex(8)}__>"
"""Told to the server, and like no user's text."""
IMAGE_BATCH = 2048
"""Gemma looks at an image's tokens all at once, so they must share a batch."""


@dataclass(frozen=True)
class Eyes:
    projector: Content
    sight: Sight | None = None
    """With it, images are sent at the size at which training took them."""

    @property
    def options(self) -> list[object]:
        sizes = self.sight.layout.server_options if self.sight else ()
        return ["--mmproj", self.projector.path, "-ub", IMAGE_BATCH, *sizes]

    def prompt(self, ids: Sequence[int], text: Callable[[Sequence[int]], str], as_they_are: bool) -> dict[str, Any]:
        assert self.sight
        parts, image = list(self.sight.parts(ids)), self.sight.album.open if as_they_are else self.sight.fitted
        return {
            "prompt_string": MARKER.join(text(each) for each, _ in parts),
            "multimodal_data": [encoded(image(name)) for _, name in parts if name],
        }
