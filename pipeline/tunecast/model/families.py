"""What Tunecast must know of a model family that its config does not say."""

import fnmatch
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    flat: bool = False
    """Its tokens meet only in ordinary attention, so batches need no padding. Tested against the padded path."""
    norm: str | None = None
    """The class of its plain RMS norm, which training fuses."""
    mlp: str | None = None
    """The class of its plain gated MLP, likewise."""
    overflows_fp16: bool = False
    always_tied: bool = False
    """llama.cpp reads its head from the embedding, whatever the file holds."""
    rowless_tokens: int = 0
    """Tokens that its tokenizer lists beyond the embedding's rows, as Gemma 3's text models do for images."""
    spelled_also: dict[str, str] = field(default_factory=dict)
    """Settings that the converter reads under an older name, by transformers' name."""


_QWEN = {"num_local_experts": "num_experts"}
FAMILIES = {
    "llama": Family(flat=True, norm="LlamaRMSNorm", mlp="LlamaMLP"),
    "mistral": Family(flat=True, norm="MistralRMSNorm", mlp="MistralMLP"),
    "mixtral": Family(flat=True, norm="MixtralRMSNorm"),
    "qwen2": Family(flat=True, norm="Qwen2RMSNorm", mlp="Qwen2MLP"),
    "qwen3": Family(flat=True, norm="Qwen3RMSNorm", mlp="Qwen3MLP"),
    "qwen3_moe": Family(flat=True, spelled_also=_QWEN),
    "qwen*": Family(spelled_also=_QWEN),
    "gemma": Family(always_tied=True),
    "gemma2": Family(flat=True, always_tied=True),
    "gemma3": Family(flat=True, overflows_fp16=True, rowless_tokens=1),
    "gemma3_text": Family(flat=True, overflows_fp16=True, rowless_tokens=1),
    "gemma3*": Family(overflows_fp16=True, rowless_tokens=1),
    "phi3": Family(flat=True, norm="Phi3RMSNorm"),
    "gpt2": Family(flat=True, spelled_also={"n_positions": "n_ctx"}),
}
"""By `model_type`. The first pattern that matches counts."""


def family(model_type: str | None) -> Family:
    return next((each for name, each in FAMILIES.items() if fnmatch.fnmatchcase(model_type or "", name)), Family())
