"""Chooses the device and the precision from what the machine really does fast."""

import ctypes
import platform
from dataclasses import dataclass

import torch

from tunecast import memory
from tunecast.model.families import family

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_MAPPINGS, _MOST_ARENAS = -1, -3, -4, -8


@dataclass(frozen=True)
class Device:
    """Where a model computes, and in which precision."""

    type: str = "cpu"
    precision: str = "fp32"

    @classmethod
    def choose(cls, wanted: str = "auto", precision: str = "auto", model_type: str = "") -> "Device":
        """A GPU if there is one, unless the CPU is wanted."""
        kind = "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"
        return cls(kind, _fastest_precision(kind, model_type) if precision == "auto" else precision)

    @property
    def is_gpu(self) -> bool:
        return self.type != "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[self.precision]

    @property
    def placement(self) -> int | str:
        """As a `device_map` names it."""
        return torch.cuda.current_device() if self.type == "cuda" else self.type

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info()[0] if self.type == "cuda" else memory.available())

    def __str__(self) -> str:
        return f"{self.type}, in {self.precision}"


def _fastest_precision(kind: str, model_type: str) -> str:
    if kind == "cuda":
        # A T4 reports bf16 support that is only emulated.
        without_bf16 = "fp32" if family(model_type).overflows_fp16 else "fp16"
        return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else without_bf16
    # Without these instructions, bf16 products are up to a hundred times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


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
