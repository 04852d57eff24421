"""Chooses the device and the precision from what the machine really does fast."""

import ctypes
import platform

import torch

from tunecast import memory
from tunecast.errors import InputError
from tunecast.model.families import family

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_MAPPINGS, _MOST_ARENAS = -1, -3, -4, -8


def choose_device(wanted: str) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device is cuda, but torch sees no GPU. In Colab: Runtime > Change runtime type.")
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def choose_precision(wanted: str, device: str, model_type: str = "") -> str:
    if wanted != "auto":
        return wanted
    if device == "cuda":
        # A T4 reports bf16 support that is only emulated.
        without_bf16 = "fp32" if family(model_type).overflows_fp16 else "fp16"
        return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else without_bf16
    # Without these instructions, bf16 products are up to a hundred times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def free_memory(device: str) -> int:
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0] if device == "cuda" else memory.available())


def reuse_freed_memory(any_size: bool = False) -> None:
    """glibc gives large blocks back at once, and faulting them in again for each tensor is slow.

    `any_size` keeps blocks of over 32 MB too, which suits work that holds only a few at a time.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        if any_size:
            ctypes.CDLL(None).mallopt(_MOST_MAPPINGS, 0)
            ctypes.CDLL(None).mallopt(_MOST_ARENAS, 1)


def return_freed_memory() -> None:
    """For work that frees large tensors between others that it keeps, which leaves glibc's heap full of holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**17)
