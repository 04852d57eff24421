"""Trains the adapter. No library version is in its key, so no upgrade ever costs the training."""

import gc
from dataclasses import dataclass
from pathlib import Path

from tunecast.config.schema import Machine, Recipe
from tunecast.data.packed import Tokens
from tunecast.engine.stage import Facts, Stage
from tunecast.errors import StageError
from tunecast.model.base import Base
from tunecast.stages.data import read_examples
from tunecast.store import files
from tunecast.store.content import Content, unkeyed
from tunecast.training.job import Job

HELD_OUT_ROWS = 64


class OtherNode(StageError):
    """This node has done its share. Node 0 holds the adapter and goes on to export it."""

    exit_status = 0


@dataclass(frozen=True)
class Train(Stage):
    """Makes `adapter/`, and `training.json` with the loss curves."""

    kind = "train"
    worker = "model"

    samples: Content
    base: Content
    rows: int
    new_tokens: Content
    settings: Recipe
    micro_batch: int = unkeyed()
    machine: Machine = unkeyed()
    name: str = unkeyed()
    tokenizer: Content = unkeyed()
    held_out: Content = unkeyed()
    trust_remote_code: bool = unkeyed()
    checkpoints: Path = unkeyed()

    def job(self) -> Job:
        examples = read_examples(self.held_out.path, HELD_OUT_ROWS)
        passes = {
            "batch_size": self.micro_batch,
            "gradient_accumulation_steps": self.settings.batch_size // self.micro_batch,
        }
        return Job(
            name=self.name,
            base=Base(self.base, self.settings.base, self.settings.double_quant, self.trust_remote_code),
            rows=self.rows,
            samples=self.samples.path,
            held_out=[Tokens.of(example.prompt_ids, example.answer_ids) for example in examples],
            new_tokens={int(token): pieces for token, pieces in files.read_json(self.new_tokens.path).items()},
            markers=files.read_json(self.samples.path / "markers.json"),
            tokenizer=self.tokenizer.path,
            recipe=self.settings.model_copy(update=passes),
            machine=self.machine,
            checkpoints=self.checkpoints / self.id.partition("/")[2],
        )

    def run(self, out: Path, log: Path) -> Facts:
        if self.machine.processes * self.machine.nodes > 1:
            from tunecast.training.launch import launch

            launch(self.job(), out, log)
        else:
            from tunecast.training.loop import train

            train(self.job(), out)
            gc.collect()
        if self.machine.node_rank:
            raise OtherNode("This node has done its share of the training. Node 0 exports the adapter.")
        facts = files.read_json(out / "training.json")
        skipped = facts["skipped_steps"]
        warnings = [f"{skipped} step(s) overflowed in fp16 and were skipped."] if skipped else []
        return {"device": facts["device"], "precision": facts["precision"], "warnings": warnings}
