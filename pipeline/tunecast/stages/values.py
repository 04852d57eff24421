"""The frozen values that pass between steps and belong to no one stage."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tunecast.engine.stage import Facts, Made
from tunecast.llamacpp.eyes import Eyes
from tunecast.model.base import Base
from tunecast.outcome import Role
from tunecast.stages.source import Source
from tunecast.store.content import Content
from tunecast.store.records import RunRecord

MODEL = "model.gguf"


class Sizes(Facts):
    """In parameters."""

    parameters: int
    unrounded: int
    """Those that stay in 16 bits on an NF4 base."""
    largest: int


@dataclass(frozen=True)
class Rehearsal:
    architecture: Made[Sizes]
    vocabulary: Made[Facts]

    @property
    def layout(self) -> Content:
        return self.architecture.part("layout.json")

    @property
    def header(self) -> Content:
        """The GGUF vocabulary that was proven."""
        return self.vocabulary.part("vocabulary.gguf")


@dataclass(frozen=True)
class Tuned:
    """A base with an adapter on it, trained here or elsewhere, or a whole model with none."""

    source: Source
    base: Base
    tokenizer: Content
    architecture: Made[Sizes]
    embedding_rows: int
    made: Made[Facts] | None = None
    record: RunRecord | None = None
    before: "Tuned | None" = None
    """The model as its last phase found it."""

    @property
    def first(self) -> "Tuned":
        """The model after its first training."""
        return self.before.first if self.before and self.before.made else self

    @property
    def adapter(self) -> Content | None:
        return self.made.part("adapter") if self.made else None


@dataclass(frozen=True)
class Link:
    """What one step made on the way to a file: a GGUF of the type `quant`, or with None a Hugging Face folder."""

    step: str
    made: Made[Facts]
    quant: str | None


@dataclass(frozen=True)
class File:
    """A model on its way out, with the chain that made it."""

    chain: tuple[Link, ...]
    quant: str = ""
    role: Role = "model"
    moved: Made[Facts] | None = None
    """Its own reference, when merging onto other weights than training's moves it on purpose."""
    imatrix: bool = False
    budget: float | None = None
    """The KL that its type was chosen to keep."""
    bits_per_weight: float | None = None
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict)
    kl_before_fit: float | None = None
    unfitted: str | None = None
    """Why it was not fitted."""
    sha256: str = ""
    eyes: Eyes | None = None
    """The projector that it is served with."""

    @property
    def made(self) -> Made[Facts]:
        return self.chain[-1].made

    @property
    def content(self) -> Content:
        return self.made.part(MODEL if self.quant else "")

    def then(self, step: str, made: Made[Facts], quant: str, **changes: Any) -> "File":
        return dataclasses.replace(self, chain=(*self.chain, Link(step, made, quant)), quant=quant, **changes)
