"""The backend for a model in PyTorch. It loads the model when it is first asked, on the fastest device that works."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from tunecast import progress
from tunecast.data.packed import Tokens
from tunecast.errors import StageError
from tunecast.evaluation.answers import FLOOR, Logprobs, Query
from tunecast.evaluation.evaluate import OutOfTime
from tunecast.model import by_layer, hardware, inference, loading, packing
from tunecast.model.base import Model
from tunecast.model.families import family
from tunecast.model.hardware import Device
from tunecast.model.shared_prefix import SharedPrefix

SCORED_AT_ONCE, GENERATED_AT_ONCE, STREAMED_AT_ONCE = 2048, 4096, 12_288
"""In tokens. A GPU that is sent each layer for each pass waits for the disk, so it takes many rows in one."""
T = TypeVar("T")


class NotANumber(StageError):
    """The model gave NaN."""


class Placement(NamedTuple):
    device: Device
    by_layer: bool = False

    def __str__(self) -> str:
        return f"{self.device}, one layer at a time" if self.by_layer else str(self.device)


def placements(model: Model, shape: Any, wanted: str) -> list[Placement]:
    """Those that may fit, the best first. float32 adds no noise, and bf16 alone adds nearly all that `same` allows."""
    parameters, may_stream = sum(each.numel() for each in shape.parameters()), not model.base.takes_images
    on_cpu = Placement(Device(), may_stream and parameters * 5 > Device().free_memory())
    if not (best := Device.choose(wanted, model_type=shape.config.model_type)).is_gpu:
        return [on_cpu]
    packed, free = (
        loading.packable(shape) if model.base.form == "nf4" and best.keeps_nf4_packed else 0,
        best.free_memory(),
    )
    narrow = [] if family(shape.config.model_type).overflows_fp16 else ["fp16"]
    whole = [Device(best.type, each) for each in dict.fromkeys(["fp32", *narrow, best.precision])]
    found = [
        Placement(each) for each in whole if (packed * 0.57 + (parameters - packed) * each.dtype.itemsize) * 1.15 < free
    ]
    layers = [sum(each.numel() for each in layer.parameters()) for layer in by_layer.layers_of(shape)]
    if may_stream and layers and (parameters - sum(layers) + max(layers)) * 4 * 1.15 < free:
        found.append(Placement(Device(best.type), by_layer=True))
    return [*found, on_cpu]


class TorchBackend:
    def __init__(
        self,
        model: Model,
        device: str,
        stops: Iterable[int] = (),
        decode: Callable[[list[int]], str] = str,
        minutes: float = math.inf,
        prefix: Sequence[int] = (),
    ) -> None:
        """The `minutes` count from when the model is loaded. Every prompt will begin with `prefix`, and go on."""
        # The last model is held in reference cycles, and this one should take its memory.
        gc.collect()
        hardware.reuse_freed_memory()
        self.stops, self._decode, self._model, self._minutes = set(stops), decode, model, minutes
        shape = loading.skeleton(model.base.weights.path, model.base.trust_remote_code, whole=model.base.takes_images)
        self._placements, self._has_gpu = placements(model, shape, device), Device.choose(device).is_gpu
        self._prefix = list(prefix) if packing.is_only_attention(shape) and not model.base.takes_images else []
        self._shared: SharedPrefix | None = None
        self._loaded: Any = None
        self._adapted: Any = None
        self._tuning_on, self._other = True, None
        self._has_room_for_two = 12 * sum(each.numel() for each in shape.parameters()) < self.device.free_memory()
        self.out_of_time = False

    @property
    def device(self) -> Device:
        return self._placements[0].device

    @property
    def slow(self) -> bool:
        """Whether it is read from disk, one layer at a time, for each pass."""
        return self._placements[0].by_layer

    @property
    def scored_at_once(self) -> int:
        return STREAMED_AT_ONCE if self.slow and self.device.is_gpu else SCORED_AT_ONCE

    def decode(self, ids: list[int]) -> str:
        return self._decode(ids)

    @contextlib.contextmanager
    def tuning_off(self) -> Iterator[None]:
        self._switch(False)
        yield
        self._switch(True)

    def _switch(self, on: bool) -> None:
        self._tuning_on = on
        if self._model.weights:
            # Tuned weights and the base's are two models. Both stay loaded only where memory is plentiful.
            self._loaded, self._other = self._other, self._loaded if self._has_room_for_two else None
            gc.collect()
            hardware.release_gpu_memory()

    def loaded(self) -> Any:
        return self._on_a_device_that_works(lambda model: model)

    def logprobs(self, queries: Sequence[Query]) -> Iterator[Logprobs]:
        rows = [Tokens.of(each.example.prompt_ids, each.along) for each in queries]
        return self.distributions(rows, lambda at, scores: _logprobs(queries[at], scores))

    def distributions(self, rows: Sequence[Tokens], take: Callable[[int, torch.Tensor], T]) -> Iterator[T]:
        """What `take` keeps of each row's log-probabilities over the whole vocabulary."""

        def work(part: slice, model: Any) -> list[T]:
            read = self._shared.log_probabilities if self._shared else partial(inference.log_probabilities, model)
            return [take(*each) for each in enumerate(read(rows[part]), part.start)]

        return self._in_batches("scoring", [len(row.ids) for row in rows], self.scored_at_once, work)

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> Iterator[list[int]]:
        def work(part: slice, model: Any) -> list[list[int]]:
            write = self._shared.generate if self._shared else partial(inference.generate, model)
            return write(prompts[part], limits[part], sorted(self.stops))

        lengths = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
        return self._in_batches("answering", lengths, GENERATED_AT_ONCE, work)

    def _in_batches(
        self, label: str, lengths: Sequence[int], tokens: int, work: Callable[[slice, Any], list[T]]
    ) -> Iterator[T]:
        for part in inference.batches([each - len(self._prefix) for each in lengths], tokens):
            progress.update(label, part.start, len(lengths))
            yield from self._on_a_device_that_works(partial(work, part))
        progress.close_bars()

    def _on_a_device_that_works(self, work: Callable[[Any], T]) -> T:
        while True:
            try:
                model = self._loaded or self._load()
                off = self._adapted and not self._tuning_on
                with self._adapted.disable_adapter() if off else contextlib.nullcontext():
                    return work(model)
            except (RuntimeError, NotANumber) as error:
                if len(self._placements) == 1 or not (
                    isinstance(error, NotANumber) or hardware.is_out_of_memory(error)
                ):
                    raise
                cause = "gives NaN" if isinstance(error, NotANumber) else "runs out of memory"
                progress.say(f"  The model {cause} on {self._placements.pop(0)}. Trying {self._placements[0]}.")
            model = self._loaded = self._other = self._adapted = self._shared = None
            hardware.release_gpu_memory()

    def _load(self) -> Any:
        base, adapter = self._model.under_adapter if self._tuning_on else self._model.base, self._model.adapter
        if self._has_gpu and not self.device.is_gpu:
            progress.say("  The model does not run on the GPU, so it is scored on the CPU, which is far slower.")
        if self.slow:
            progress.say("  The model is larger than free memory, so it is read one layer at a time.")
            model = loading.load_by_layer(base, self._model.vocab_size, self.device.type)
        else:
            model = loading.load(base, self._model.vocab_size, self.device).eval()
        inference.use_onednn(model, self.device)
        self._adapted = loading.with_adapter(model, adapter.path) if adapter else None
        deadline = time.monotonic() + 60 * self._minutes

        def look_at_the_clock(*_: object) -> None:
            if time.monotonic() > deadline:
                self.out_of_time = True
                raise OutOfTime

        # Before every layer, as one pass of a model that is read from disk can take an hour.
        whole = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
        for module in (*whole, *by_layer.layers_of(model)):
            module.register_forward_pre_hook(look_at_the_clock)
        self._shared = SharedPrefix(model, self._prefix) if self._prefix else None
        self._loaded = model
        return model


def _logprobs(query: Query, scores: torch.Tensor) -> Logprobs:
    if scores.isnan().any():
        raise NotANumber("The model gives NaN on a held-out row, so its weights or the adapter's are damaged.")

    def at(ids: Any) -> torch.Tensor:
        # MPS has no float64.
        found = scores.gather(1, torch.tensor(ids, device=scores.device)).cpu()
        return found.clamp(min=FLOOR).double().round(decimals=6)

    found = Logprobs(top=scores.argmax(1).tolist(), answer=at([[token] for token in query.along])[:, 0].tolist())
    if query.top_ids or query.listed:
        found.top_ids = query.top_ids or scores.topk(min(query.listed, scores.shape[1])).indices.tolist()
        found.log_probabilities = at(found.top_ids).tolist()
    return found
