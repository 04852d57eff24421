"""A float32 model whose decoder layers are read from disk for each pass, and dropped after it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from tunecast.errors import InputError
from tunecast.model.weights import Checkpoint, mean_row


class Parameters:
    """Reads a model's parameters one at a time, renamed and joined as transformers itself does on loading."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint, self._state = model, checkpoint, model.state_dict()
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        self.sources: dict[str, list[tuple[str, str | None]]] = {}
        self._made_with: dict[str, str] = {}
        for stored in sorted(checkpoint.names, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                stored, renamings, converters, model.base_model_prefix, self._state
            )
            if name not in self._state and stored in self._state:
                name, pattern = stored, None
            self.sources.setdefault(name, []).append((stored, pattern))
            targets = self._converters[pattern].target_patterns if pattern else [""]
            self._made_with |= {name.replace(targets[0], other): name for other in targets}

    def __contains__(self, name: str) -> bool:
        return name in self._made_with

    def read(self, name: str) -> torch.Tensor:
        if name not in self:
            raise InputError(f"The model's config declares {name}, but its weights have no such tensor.")
        first = self._made_with[name]
        stored, pattern = self.sources[first][0]
        if pattern is None:
            return self._checkpoint.read(stored)
        converter = copy.deepcopy(self._converters[pattern])
        for stored, pattern in self.sources[first]:
            converter.add_tensor(first, stored, pattern, self._checkpoint.read(stored))
        made = converter.convert(first, model=self._model, config=self._model.config)[name]
        return made[0] if isinstance(made, list) else made


def layers_of(model: Any) -> list[Any]:
    """The outermost blocks, since some families nest them."""
    if isinstance(model, transformers.modeling_layers.GradientCheckpointingLayer):
        return [model]
    return [layer for child in model.children() for layer in layers_of(child)]


Reader = Callable[[], torch.Tensor]
AsSeen = Callable[[str, torch.Tensor], torch.Tensor]


def give_values(
    model: Any,
    parameters: Parameters,
    as_seen: AsSeen,
    deferred: list[Any],
    place: Callable[[torch.Tensor], torch.Tensor],
) -> dict[Any, str]:
    """Fills a skeleton but for the `deferred` parameters. Returns what stands in for each, with its name."""
    later, names = set(map(id, deferred)), {}
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    for parameter in list(model.parameters()):
        name = next(filter(parameters.__contains__, aliases[id(parameter)]), aliases[id(parameter)][0])
        data = _nothing(parameter) if id(parameter) in later else place(as_seen(name, parameters.read(name)))
        real = torch.nn.Parameter(data, requires_grad=False)
        if id(parameter) in later:
            names[real] = name
        for holder, _, attribute in (alias.rpartition(".") for alias in aliases[id(parameter)]):
            setattr(model.get_submodule(holder), attribute, real)
    for name, buffer in model.named_buffers():
        if name in parameters:
            buffer.data = parameters.read(name).to(buffer.dtype)
    return names


def fill(model: Any, checkpoint: Checkpoint, as_seen: AsSeen, tables: list[Any], device: str) -> None:
    """Give a skeleton its values. Of the embeddings in `tables`, each pass reads only the rows that it looks up."""
    parameters = Parameters(model, checkpoint)
    held = [each for layer in layers_of(model) for each in layer.parameters()] + [table.weight for table in tables]
    names = give_values(model, parameters, as_seen, held, lambda weight: weight.to(device))
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)

    def read(own: list[Any], *_: Any) -> None:
        for parameter in own:
            parameter.data = as_seen(names[parameter], parameters.read(names[parameter])).to(device)

    def drop(own: list[Any], *_: Any) -> None:
        for parameter in own:
            parameter.data = _nothing(parameter, device)

    drop(list(names))
    for layer in layers_of(model):
        layer.register_forward_pre_hook(functools.partial(read, list(layer.parameters())))
        layer.register_forward_hook(functools.partial(drop, list(layer.parameters())))
    for table in tables:
        _look_up_on_disk(table, checkpoint, parameters.sources[names[table.weight]][0][0])


def _nothing(like: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    return torch.zeros((), device=device).expand(like.shape)


def _look_up_on_disk(table: Any, checkpoint: Checkpoint, stored: str) -> None:
    rows, mean = checkpoint.shape(stored)[0], functools.cache(lambda: mean_row(checkpoint.pieces(stored)))

    def narrow(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        wanted, places = inputs[0].unique(return_inverse=True)
        found = [checkpoint.read(stored, slice(at, at + 1)) if at < rows else mean() for at in wanted.tolist()]
        table.weight.data = torch.cat(found).to(places.device, torch.float32)
        return places

    table.padding_idx = None
    table.register_forward_pre_hook(narrow)
