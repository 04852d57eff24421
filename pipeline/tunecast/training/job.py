"""All that a training process is told."""

from dataclasses import dataclass
from pathlib import Path

from tunecast.config.schema import Machine, Recipe
from tunecast.data.packed import Tokens
from tunecast.model.base import Base


@dataclass(frozen=True)
class Job:
    name: str
    base: Base
    rows: int
    """Of the embedding."""
    samples: Path
    held_out: list[Tokens]
    new_tokens: dict[int, list[int]]
    markers: list[int]
    tokenizer: Path
    recipe: Recipe
    machine: Machine
    checkpoints: Path
