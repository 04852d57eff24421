"""What every stage is: a frozen dataclass whose fields are all that it may read."""

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tunecast.store.content import describe
from tunecast.store.hashing import digest

Facts = dict[str, Any]

ORDER = (
    "tokenizer", "data", "preflight", "train", "adapter", "reference", "merge", "convert", "imatrix", "choose",
    "quantize", "stamp", "verify", "lora", "gate", "publish",
)  # fmt: skip


@dataclass(frozen=True)
class Stage:
    kind: ClassVar[str]
    """The store's folder for its artifacts, and the name it is reported under unless the job gives another."""
    revision: ClassVar[int] = 1
    """Raised when the same inputs should give a different artifact. Never raised for `train`."""
    scratch: ClassVar[bool] = False
    libraries: ClassVar[tuple[str, ...]] = ()
    """The libraries whose versions are part of the key."""
    worker: ClassVar[str | None] = None
    """Stages that follow each other with the same name here share one child process, and so its imports."""
    light: ClassVar[bool] = False
    """Whether it can run beside an idle worker. Any other stage gets the worker's memory first."""

    def run(self, out: Path, log: Path) -> Facts:
        """Write the artifact's files into `out`, and return small facts for its manifest."""
        raise NotImplementedError

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        versions = {f"library.{name}": version(name) for name in self.libraries}
        return {**describe(self), **versions, "stage revision": self.revision}

    @property
    def id(self) -> str:
        return f"{self.kind}/{digest(self.inputs)}"


def version(library: str) -> str:
    """Without the local part, such as `+cpu`, which describes the machine."""
    try:
        return importlib.metadata.version(library).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
