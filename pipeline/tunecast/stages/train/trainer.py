"""TRL's trainer, with our batches and loss. It keeps the optimizer, schedule, callbacks, saving and resuming."""

import contextlib
import gc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import datasets
import torch
import trl

from tunecast import progress
from tunecast.data.packed import Packed, Tokens
from tunecast.errors import StageError
from tunecast.model import packing
from tunecast.stages.train import callbacks, loss
from tunecast.stages.train.job import Job, Schedule

if TYPE_CHECKING:
    from transformers import Trainer as Upstream
else:
    Upstream = object

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE = 2.0**9, 200
"""torch starts at 65,536 and skips a step for each halving, which can be all the steps of a short training."""


class StepMixin(Upstream):
    """One of its steps is a whole effective batch, which it takes in as many micro-batches as memory needs.

    It goes before one of TRL's trainers among a class's bases. That class says how to `read` its rows, the `size` of
    some of them, and their loss, `summed` over that size.
    """

    def __init__(self, job: Job, samples: Any, schedule: Schedule, **options: Any):
        # On a packed base TRL casts the adapter to bf16, in which small updates are rounded away.
        precise = [(each, each.data) for each in options["model"].parameters() if each.requires_grad]
        super().__init__(**options)
        for parameter, values in precise:
            parameter.data = values
        self.samples, self.schedule, self.sharded = samples, schedule, job.machine.fsdp
        self.micro_batch, self.may_checkpoint = job.recipe.batch_size, bool(job.machine.gradient_checkpointing)
        self.inner, self.share = self.model.get_base_model(), not _has_dropout(self.model)
        # Ours is the model's own forward, so that DDP's wrapper and autocast see it.
        self.inner.forward = self.forward
        if self.args.fp16:
            # accelerate scales the loss only on accelerators, and unscaled fp16 gradients underflow on a CPU too.
            scaler = torch.amp.GradScaler(self.args.device.type, FIRST_LOSS_SCALE, growth_interval=STEPS_TO_DOUBLE)
            self.accelerator.native_amp, self.accelerator.scaler = True, scaler

    def prepare(self) -> None:
        """Called with the model as the job found it, before any checkpoint is loaded."""

    def gathered(self, rows: Sequence[Any]) -> Any:
        return rows

    def warnings(self) -> list[str]:
        return []

    def get_train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader([{"step": step} for step in range(self.schedule.steps)], batch_size=1)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Counting them walks over every parameter in every step."""
        return 0

    def _load_scaler(self, checkpoint: str | None) -> None:
        """A run that began in fp16 may resume on hardware that needs no loss scale."""
        if self.accelerator.scaler:
            super()._load_scaler(checkpoint)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        step = int(inputs["step"])
        rows = [self.samples[index] for index in self.schedule.samples(step)]
        if not self.inner.training:
            model.train()
        while True:
            try:
                return self._accumulate(model, rows, step)
            except torch.OutOfMemoryError:
                self._use_less_memory()
            # Outside the handler, where the traceback no longer holds the failed pass's tensors.
            model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()

    def _accumulate(self, model: Any, rows: list[Any], step: int) -> torch.Tensor:
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        torch.manual_seed((self.args.seed * 1_000_003 + step) * processes + rank)
        # Processes average their gradients, so each weighs its tokens by their number.
        weight = processes / self.size(rows)
        ours = rows[rank::processes]
        total = torch.zeros((), device=self.args.device)
        passes = math.ceil(len(rows) / processes / self.micro_batch)
        for number in range(passes):
            part = ours[number * self.micro_batch : (number + 1) * self.micro_batch]
            local = number < passes - 1
            # A process with no rows left still takes part in the exchange.
            batch = self.gathered(part or rows[:1])
            with (
                self.accelerator.no_sync(model) if local else contextlib.nullcontext(),
                packing.attention_by_row(self.inner),
            ):
                value = self.summed(model, batch) * (weight if part else 0)
                self.accelerator.backward(value)
            total += value.detach()
        if not total.isfinite():
            raise StageError(self._not_a_number(f"loss became {float(total)} at step {step + 1}", step))
        return total

    def _not_a_number(self, what: str, step: int) -> str:
        if self.args.fp16:
            return (
                f"The {what}. Likely cause and fix: fp16 overflows in this model: set train.precision to bf16 or fp32."
            )
        if not step:
            return f"The {what}. Likely cause: the base weights give NaN before any training."
        return f"Training diverged: the {what}, so lower train.learning_rate. {callbacks.blame_rate(self.args)}"

    def _use_less_memory(self) -> None:
        alone = self.accelerator.num_processes == 1
        if self.micro_batch > 1 and alone:
            self.micro_batch = math.ceil(self.micro_batch / 2)
            progress.say(f"Out of memory: now {self.micro_batch} row(s) at a time, with the same effective batch.")
        elif self.may_checkpoint and not self.inner.is_gradient_checkpointing and alone:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})
            progress.say("Out of memory: gradient checkpointing is now on.")
        else:
            fix = "Lower train.max_length, or choose a smaller model"
            if self.micro_batch > 1:
                fix = "Halve train.batch_size and double train.gradient_accumulation_steps, which keeps the checkpoints"
            raise StageError(f"The GPU ran out of memory. {fix}.")


class Trainer(StepMixin, trl.SFTTrainer):
    read = staticmethod(lambda job: Packed(job.samples))

    def __init__(self, *shared_arguments: Any, **options: Any):
        rows = datasets.Dataset.from_dict({"step": [0]})
        super().__init__(*shared_arguments, train_dataset=rows, data_collator=lambda batch: batch[0], **options)

    @staticmethod
    def arguments(job: Job, **shared: Any) -> Any:
        return trl.SFTConfig(dataset_kwargs={"skip_prepare_dataset": True}, **shared)

    def forward(self, rows: Sequence[Tokens], **_: Any) -> torch.Tensor:
        return loss.packed_loss(self.inner, rows, self.share, sharded=self.sharded)

    def size(self, rows: Sequence[Tokens]) -> int:
        return sum(sum(row.trained[1:]) for row in rows)

    def summed(self, model: Any, rows: Sequence[Tokens]) -> torch.Tensor:
        return model(rows=rows)

    @torch.no_grad()
    def held_out_loss(self, rows: Sequence[Tokens]) -> float | None:
        """None when memory runs out, as a point on a curve is not worth the training."""
        self.model.eval()
        parts = (rows[start : start + self.micro_batch] for start in range(0, len(rows), self.micro_batch))
        try:
            with packing.attention_by_row(self.inner):
                total = sum(float(self.model_wrapped(rows=part)) for part in parts)
        except torch.OutOfMemoryError:
            if self.sharded:
                raise
            progress.say("Out of memory: this held-out loss is left out.")
            return None
        finally:
            self.model.train()
        return total / self.size(rows)


def _has_dropout(model: Any) -> bool:
    in_layers = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    config = model.config.get_text_config()
    return in_layers or any(getattr(config, name, 0) for name in ("attention_dropout", "router_jitter_noise"))
