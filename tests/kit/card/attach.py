"""Puts the card into torch as it is imported."""

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import sys
import types

from kit.card import CARDS


def on_import():
    class Finder:
        def find_spec(self, name, *_):
            if name != "torch":
                return None
            spec = importlib.machinery.PathFinder.find_spec(name)
            spec.loader.exec_module = lambda module, run=spec.loader.exec_module: _attach(lambda: run(module))
            return spec

    sys.meta_path.insert(0, Finder())


@functools.cache
def library():
    return ctypes.CDLL(os.environ["STANDIN_LIBRARY"])


def number(name):
    """live, peak, cap, dry, up or down. Read or set its `.value`."""
    return ctypes.c_int64.in_dll(library(), f"sg_{name}")


def _attach(import_torch):
    """The hooks must be there before torch's Python module first asks for them."""
    library()
    import_torch()
    import torch

    library().sg_install()
    capability = CARDS[os.environ["STANDIN_CARD"]][0]
    number("cap").value = size = int(float(os.environ["STANDIN_GB"]) * 1e9)
    number("dry").value = 300_000 if os.environ["STANDIN_DRY"] else 0
    for name in ("mul_.Scalar", "_fft_r2c", "convolution", "convolution_backward", "native_layer_norm", "_grouped_mm"):
        library().sg_on_cpu(b"aten", name.encode())
    card = types.SimpleNamespace(
        name="stand-in",
        major=capability[0],
        minor=capability[1],
        total_memory=size,
        multi_processor_count=40,
        memory_clock_rate=5_001_000,
        memory_bus_width=256,
        clock_rate=1_590_000,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_capability": capability,
        "get_device_name": card.name,
        "get_device_properties": card,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
    } | dict.fromkeys(
        (
            "_lazy_init",
            "init",
            "set_device",
            "empty_cache",
            "synchronize",
            "manual_seed",
            "manual_seed_all",
            "set_rng_state",
            "set_rng_state_all",
            "reset_peak_memory_stats",
        )
    )
    patches = {name: _always(answer) for name, answer in answers.items()} | {
        "mem_get_info": lambda *_: (number("cap").value - number("live").value, number("cap").value),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "memory_allocated": lambda *_: number("live").value,
        "memory_reserved": lambda *_: number("live").value,
        "max_memory_allocated": lambda *_: number("peak").value,
    }
    with contextlib.suppress(ImportError):
        _bitsandbytes(torch)
    for name, function in patches.items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                setattr(module, name, function)
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None
    # A CPU build cannot make an empty CUDA storage from Python, which deepcopy does.
    torch.UntypedStorage.clone = lambda self: (
        torch.empty(0, dtype=torch.uint8, device=self.device).set_(self).clone().untyped_storage()
    )
    # CUDA's takes integers.
    torch.histc = lambda x, *more, real=torch.histc, **named: real(x.float(), *more, **named).to(x.dtype)
    torch.autograd.set_multithreading_enabled(False)
    _attention(torch, capability)
    _widening_softmax(torch)


def _always(answer):
    return lambda *_, **__: answer


def _bitsandbytes(torch):
    """Imported while there is no GPU, so that it does not look for its CUDA library. Each of these is one kernel."""
    os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
    os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
    import bitsandbytes  # noqa: F401

    for name in ("quantize_4bit", "dequantize_4bit", "gemm_4bit", "quantize_blockwise", "dequantize_blockwise"):
        library().sg_on_cpu(b"bitsandbytes", name.encode())


def _widening_softmax(torch):
    """Only CUDA's takes fp16 and gives float32."""
    for name in ("_softmax", "_log_softmax"):
        ahead, back = getattr(torch.ops.aten, name).out, getattr(torch.ops.aten, f"{name}_backward_data").out

        def forward(x, dim, widens, ahead=ahead):
            x = x.to(torch.float32 if widens else x.dtype, memory_format=torch.contiguous_format, copy=True)
            return ahead(x, dim, False, out=x) if number("dry").value else ahead(x, dim, False, out=torch.empty_like(x))

        def backward(grad, y, dim, dtype, back=back):
            out = y.new_empty(y.shape)
            return back(grad, y, dim, y.dtype, **{back._schema.arguments[-1].name: out}).to(dtype)

        torch.library.impl(f"aten::{name}", "cuda", forward)
        torch.library.impl(f"aten::{name}_backward_data", "cuda", backward)


def _attention(torch, capability):
    """Fused where CUDA would fuse it (sdp_utils.cpp), and by plain products otherwise, with their memory."""
    plain = torch.nn.functional.scaled_dot_product_attention

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if query.is_cuda and torch.is_autocast_enabled("cuda"):
            query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
        grouped, new = query.shape[1] != key.shape[1], capability >= (8, 0)
        flash = new and attn_mask is None and query.dtype != torch.float32 and query.shape[-1] <= 256
        efficient = not grouped and (new or query.dtype != torch.bfloat16)
        if not (query.is_cuda and (flash or efficient)) or dropout_p or value.shape[-1] != query.shape[-1]:
            return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None:
            added = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = (
                added.masked_fill_(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask.to(added)
            )
        query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]

    torch.nn.functional.scaled_dot_product_attention = attend
