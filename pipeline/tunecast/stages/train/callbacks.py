"""Callbacks that stop a training that diverges, and keep the step with the lowest held-out loss."""

from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file, save_file

from tunecast.errors import StageError

BEST = "best.safetensors"


def blame_rate(args: Any) -> str:
    rate = args.learning_rate
    return f"The learning rate, {rate:g}, is most likely too high. Try train.learning_rate={rate / 10:g}."


class Divergence(transformers.TrainerCallback):
    """A spike passes, so the loss must stay far above where it began. Every process sees the same, gathered losses."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        patience = min(30, max(3, state.max_steps // 20))
        recent = [each["loss"] for each in state.log_history[-2 * patience :] if "loss" in each][-patience:]
        if "loss" not in logs or len(recent) < patience:
            return
        # One batch can be easy by chance, so the held-out loss before the first step has a say.
        opening = (("eval_loss", 0), ("loss", 1))
        start = max(each.get(key, 0) for each in state.log_history[:3] for key, step in opening if each["step"] == step)
        if min(recent) > start + max(1.5, start / 2):
            raise StageError(
                f"Training diverged, and was stopped at step {state.global_step} of {state.max_steps}: the loss began "
                f"at {start:.2f} and has been over {min(recent):.2f} for {patience} steps. {blame_rate(args)}"
            )


class Begun(transformers.TrainerCallback):
    def __init__(self, resumed: bool) -> None:
        self.stepped = resumed

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.stepped = True


class KeepBest(transformers.TrainerCallback):
    """The best weights so far travel with each checkpoint. It must come before the callback that seals them."""

    def __init__(self, model: Any, resumed: Path | None) -> None:
        self._trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._best = load_file(resumed / BEST) if resumed and (resumed / BEST).exists() else {}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "eval_loss" in logs and state.global_step and best_step(state) == state.global_step:
            self._best = {name: value.detach().to("cpu", copy=True) for name, value in self._trained.items()}

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._best and state.is_world_process_zero:
            save_file(self._best, Path(args.output_dir) / f"checkpoint-{state.global_step}" / BEST)

    def restore(self) -> None:
        for name, value in self._best.items():
            self._trained[name].data.copy_(value)


def best_step(state: Any) -> int:
    measured = [(each["eval_loss"], each["step"]) for each in state.log_history if "eval_loss" in each and each["step"]]
    return int(min(measured, default=(0, state.global_step))[1])
