"""Trainer callbacks that print what a step takes."""

import json
import time

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")


def products():
    """A callback that prints the time of a step's matrix products on a CPU, but for those in torch's own attention."""
    import torch
    import transformers

    class Products(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
                self.profile.start()
            if state.global_step == state.max_steps:
                self.profile.stop()
                spent = sum(each.self_cpu_time_total for each in self.profile.key_averages() if each.key in PRODUCTS)
                print("\nCLOCK", json.dumps([spent / 1e6 / (state.max_steps - 1), 0]), flush=True)

    return Products()


def counts():
    """A callback that prints the last step's operations on the stand-in card, its TFLOP, and its peak memory."""
    import transformers
    from kit.card.attach import number
    from kit.card.count import Count

    class Counts(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == state.max_steps - 1:
                number("peak").value, self.count = 0, Count().__enter__()

        def on_step_end(self, args, state, control, **_):
            if state.global_step == state.max_steps:
                self.count.__exit__(None, None, None)
                found = [self.count.operations.total(), self.count.flops / 1e12, number("peak").value / 1e9]
                print(self.count.operations.most_common(), "\nCLOCK", json.dumps(found), flush=True)

    return Counts()


def clock():
    """A callback that prints the mean time of the steps after the first, and a GPU's peak memory."""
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
