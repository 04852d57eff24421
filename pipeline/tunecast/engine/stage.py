"""What every stage is: a frozen dataclass whose fields are all that it may read, and which returns typed facts."""

import enum
import functools
import importlib.metadata
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform

from pydantic import BaseModel, ConfigDict

from tunecast.store.artifacts import Artifact
from tunecast.store.content import Content, describe, unkeyed
from tunecast.store.hashing import digest

SPENT = "spent"


class Facts(BaseModel):
    """What a stage tells later ones through its manifest. A field's alias is its stored name, which never changes."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    warnings: list[str] = []


F = TypeVar("F", bound=Facts, covariant=True)


class Keep(enum.Enum):
    SCRATCH = "freed at will, and made again when a later stage needs it"
    KEPT = "kept while a training or a recent release uses it"
    PRECIOUS = "synced to disk, and removed only when it is named"


@dataclass(frozen=True)
class Made(Artifact, Generic[F]):
    facts: F


@dataclass_transform(frozen_default=True, field_specifiers=(unkeyed,))
@dataclass(frozen=True)
class Stage(Generic[F]):
    kind: ClassVar[str]
    """The store's folder for its artifacts."""
    revision: ClassVar[int] = 1
    """Raised when the same inputs should give a different artifact. Never raised for a stage that `trains`."""
    keep: ClassVar[Keep] = Keep.KEPT
    trains: ClassVar[bool] = False
    """A training is never done again unasked, even when its artifact is damaged."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The libraries whose versions are part of the key."""
    worker: ClassVar[str | None] = None
    """Stages that follow each other with the same name here share one child process, and so its imports."""
    light: ClassVar[bool] = False
    """Whether it can run beside an idle worker. Any other stage gets the worker's memory first."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)

    def run(self, out: Path, log: Path) -> F:
        """Write the artifact's files into `out`, and return small facts for its manifest."""
        raise NotImplementedError

    def spends(self) -> Content | None:
        """A scratch folder that nothing needs after this stage, which may then free it as it reads.

        Unless another run is reading it, the stage finds it moved into `out / SPENT`.
        """
        return None

    @classmethod
    def read(cls, artifact: Artifact) -> Made[F]:
        [facts] = typing.get_args(cls.__orig_bases__[-1])  # type: ignore[attr-defined]
        return Made(artifact.manifest, artifact.path, facts.model_validate(artifact.manifest.facts))

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        versions = {f"library.{name}": version(name) for name in self.libraries}
        return {**describe(self), **versions, "stage revision": self.revision}

    @property
    def id(self) -> str:
        return f"{self.kind}/{digest(self.inputs)}"

    @property
    def scratch(self) -> bool:
        return self.keep is Keep.SCRATCH


def replaceable_kinds() -> set[str]:
    """Any other kind is precious, or is one that this code does not know and must leave alone."""
    found = Stage.__subclasses__()
    for stage in found:
        found += stage.__subclasses__()
    return {stage.kind for stage in found if stage.keep is not Keep.PRECIOUS}


def version(library: str) -> str:
    """Without the local part, such as `+cpu`, which describes the machine."""
    try:
        return importlib.metadata.version(library).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
