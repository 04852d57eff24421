"""Real models' shapes, as files of zeros that take no disk, for a dry card."""

import json
import math
import struct

from kit import tiny

SHAPES = {
    "360M": {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
    | {"vocab_size": 49152, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"vocab_size": 128256, "tie_word_embeddings": False},
}


def write(folder, size):
    import torch
    import transformers

    tiny.write_model(folder)
    options = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "max_position_embeddings": 131072}
    (config := transformers.LlamaConfig(num_hidden_layers=32, **SHAPES[size], **options)).save_pretrained(folder)
    with torch.device("meta"):
        tensors = dict(transformers.LlamaForCausalLM(config).named_parameters())
    header, end = {}, 0
    for name, each in tensors.items():
        header[name] = {"dtype": "BF16", "shape": each.shape, "data_offsets": [end, end := end + 2 * each.numel()]}
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return folder
