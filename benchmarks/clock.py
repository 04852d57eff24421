"""A trainer callback that prints the mean time of the steps after the first, and a GPU's peak memory."""

import json
import time


def clock():
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if state.global_step == 1:
                self.began = time.monotonic()
            if state.global_step == state.max_steps:
                gpu = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0
                print("\nCLOCK", json.dumps([(time.monotonic() - self.began) / (state.max_steps - 1), gpu]), flush=True)

    return Clock()
