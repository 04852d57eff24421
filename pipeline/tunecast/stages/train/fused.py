"""Layers that give PEFT's and transformers' results with fewer passes over memory, and less kept for backward."""

import functools
from typing import Any

import bitsandbytes
import torch
from peft.tuners import lora
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from tunecast.model.families import FAMILIES

_RMS_NORMS = {each.norm for each in FAMILIES.values()}
_GATED_MLPS = {each.mlp for each in FAMILIES.values()}


def _dtype(layer: Any) -> Any:
    return getattr(layer.base_layer, "compute_dtype", layer.base_layer.weight.dtype)


def _weight(layer: Any) -> Any:
    """A packed weight is expanded for one product, and not kept."""
    weight = layer.base_layer.weight
    if not isinstance(layer.base_layer, bitsandbytes.nn.Linear4bit):
        return weight.T if isinstance(layer.base_layer, Conv1D) else weight
    return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state).to(_dtype(layer))


def _project(x: Any, layer: Any, down: Any, up: Any) -> tuple[Any, Any]:
    """The layer's output, with the LoRA term added in place, and the low-rank values that backward needs."""
    narrow = (x @ down.to(x.dtype).T).mul_(layer.scaling["default"])
    return functional.linear(x, _weight(layer), layer.base_layer.bias).addmm_(narrow, up.to(x.dtype).T), narrow


def _project_back(grad: Any, x: Any, narrow: Any, layer: Any, down: Any, up: Any, into: Any = None) -> tuple[Any, ...]:
    grad_narrow = (grad @ up.to(x.dtype)).mul_(layer.scaling["default"])
    weight = _weight(layer)
    grad_x = (grad @ weight if into is None else into.addmm_(grad, weight)).addmm_(grad_narrow, down.to(x.dtype))
    return grad_x, grad_narrow.T @ x, (narrow.T @ grad).T


def _factors(*layers: Any) -> list[Any]:
    return [factor["default"].weight for layer in layers for factor in (layer.lora_A, layer.lora_B)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, layer: Any, down: Any, up: Any) -> Any:
        out, narrow = _project(x, layer, down, up)
        ctx.layer = layer
        ctx.save_for_backward(x, narrow, down, up)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        x, narrow, down, up = ctx.saved_tensors
        grad_x, *grads = _project_back(grad, x, narrow, ctx.layer, down, up)
        return grad_x, None, *grads


class _GatedMlp(torch.autograd.Function):
    """Keeps the gate and up projections for backward, and computes their product again."""

    @staticmethod
    def forward(ctx: Any, x: Any, mlp: Any, *factors: Any) -> Any:
        gate, gate_narrow = _project(x, mlp.gate_proj, *factors[:2])
        up, up_narrow = _project(x, mlp.up_proj, *factors[2:4])
        out, down_narrow = _project(functional.silu(gate).mul_(up), mlp.down_proj, *factors[4:])
        ctx.mlp = mlp
        ctx.save_for_backward(x, gate, up, gate_narrow, up_narrow, down_narrow, *factors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        x, gate, up, gate_narrow, up_narrow, down_narrow, *factors = ctx.saved_tensors
        active = functional.silu(gate)
        grad_mid, *down_grads = _project_back(grad, active * up, down_narrow, ctx.mlp.down_proj, *factors[4:])
        grad_x, *up_grads = _project_back(active.mul_(grad_mid), x, up_narrow, ctx.mlp.up_proj, *factors[2:4])
        grad_gate = torch.ops.aten.silu_backward(grad_mid.mul_(up), gate)
        grad_x, *gate_grads = _project_back(
            grad_gate, x, gate_narrow, ctx.mlp.gate_proj, factors[0], factors[1], grad_x
        )
        return grad_x, None, *gate_grads, *up_grads, *down_grads


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, epsilon: float) -> Any:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        x, weight, inverse = ctx.saved_tensors
        scaled = (grad * weight).float()
        along = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
        return scaled.addcmul_(x, along, value=-1).mul_(inverse).to(x.dtype), None, None


def _by_token(function: Any, module: Any, layers: list[Any], x: Any) -> Any:
    tokens = x.reshape(-1, x.shape[-1]).to(_dtype(layers[0]))
    return function.apply(tokens, module, *_factors(*layers)).view(*x.shape[:-1], -1)


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) in (lora.Linear, lora.Linear4bit)
        and type(layer.base_layer) in (torch.nn.Linear, Conv1D, bitsandbytes.nn.Linear4bit)
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity)
        and not layer.lora_variant
    )


def fuse(model: Any) -> None:
    for module in model.modules():
        kind = type(module).__name__
        if _is_plain(module):
            module.forward = functools.partial(_by_token, _Linear, module, [module])
            weight = module.base_layer.weight
            if weight.is_cpu and weight.dtype == torch.float32 and not isinstance(module.base_layer, Conv1D):
                # MKL's forward product is faster on a weight that is laid out column by column.
                weight.data = weight.data.T.contiguous().T
        elif kind in _GATED_MLPS and module.config.hidden_act == "silu":
            if all(map(_is_plain, layers := [module.gate_proj, module.up_proj, module.down_proj])):
                module.forward = functools.partial(_by_token, _GatedMlp, module, layers)
        elif kind == "NewGELUActivation":
            module.forward = functools.partial(functional.gelu, approximate="tanh")
        elif kind in _RMS_NORMS and not module.weight.requires_grad:
            module.forward = lambda x, norm=module: _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)
