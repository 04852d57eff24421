"""What a phase aims at, beyond its recipe."""

from dataclasses import dataclass
from typing import Any

from tunecast.config.phases import DEFAULTS, Phase
from tunecast.evaluation.metrics import Metric
from tunecast.store.content import Content, unkeyed


@dataclass(frozen=True)
class Objective:
    method: str
    beta: float | None = None
    loss_type: str | None = None
    temperature: float | None = None
    generations: int | None = None
    max_tokens: int | None = None
    reward: Metric | None = None
    logits: Content | None = None
    """A teacher's, which `sft` then learns in place of the rows' own tokens."""
    stops: tuple[int, ...] = unkeyed(default=())

    @classmethod
    def of(cls, phase: Phase, stops: list[int], logits: Content | None = None) -> "Objective":
        named = DEFAULTS[phase.method].keys() & cls.__dataclass_fields__
        settings = {name: phase.setting(name) for name in named}
        return cls(phase.kind, reward=reward_of(phase), logits=logits, stops=tuple(stops), **settings)

    @property
    def trainer(self) -> Any:
        from tunecast.stages.phase import distill, dpo, grpo

        return {"sft": distill.Distill, "dpo": dpo.Dpo, "orpo": dpo.Orpo, "kto": dpo.Kto, "grpo": grpo.Grpo}[
            self.method
        ]


def reward_of(phase: Phase) -> Metric | None:
    """Named without its folder, so that its source is in the key and its place is not."""
    return Metric.of(phase.reward.name.rpartition("/")[2], phase.reward.path) if phase.reward else None
