"""Tiny models that see, and a task that only the image can answer."""

import csv
import json
import random

from kit import makers, tiny

COLOURS = {"wait": (200, 40, 40), "repair": (40, 180, 60), "correct": (40, 60, 210)}
HALVED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}
TILE = {"model_type": "idefics3_vision", "image_size": 32, "patch_size": 8, "hidden_act": "gelu_pytorch_tanh"}
SMOL = makers.Release(
    "Idefics3ForConditionalGeneration",
    {"model_type": "idefics3", "scale_factor": 2, "vision_config": makers.TOWER | TILE, "pad_token_id": 0}
    | {"text_config": makers.TEXT | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}},
    file="model.safetensors",
)
ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
FAMILIES = {
    "SmolVLM": (
        SMOL,
        ["<image>", "<fake_token_around_image>", "<global-img>", *ROWS],
        {"image_token_id": 3},
        HALVED | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "Gemma 3": (
        makers.RELEASES["Gemma 3"],
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        {"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5},
        HALVED | {"size": {"height": 28, "width": 28}, "image_seq_length": 4},
    ),
    "Gemma 4": (
        makers.RELEASES["Gemma 4 MoE"],
        ["<|image|>", "<|image>", "<image|>"],
        {"image_token_id": 3, "boi_token_id": 4, "eoi_token_id": 5},
        {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False, "max_soft_tokens": 70},
    ),
    "Qwen3.5": (
        makers.RELEASES["Qwen3.5"],
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        {"image_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5},
        HALVED
        | {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
        | {"size": {"shortest_edge": 4096, "longest_edge": 65536}},
    ),
}
"""The release, its tokens for images, their ids, and its image processor's settings."""


def write_model(folder, family):
    import dataclasses
    from unittest import mock

    release, special, ids, processor = FAMILIES[family]
    # llama.cpp takes a square MLP for one from an old converter, and swaps its two matrices.
    vision = release.config["vision_config"] | {"initializer_range": 0.1, "intermediate_size": 96}
    vision |= {"patch_size": 16, "position_embedding_size": 64} if family == "Gemma 4" else {}
    vision |= {"deepstack_visual_indexes": [], "patch_size": 16, "spatial_merge_size": 2} if "depth" in vision else {}
    config = release.config | ids | {"vision_config": vision}
    if family == "Gemma 4":
        # A random router has near ties, which the projector's rounding to 16 bits can decide otherwise.
        config["text_config"] = config["text_config"] | {"top_k_experts": config["text_config"]["num_experts"]}
    release = dataclasses.replace(release, config=config)

    def build(name, real=makers.build):
        model = real(name)
        for name, weight in model.named_parameters():
            if "mm_input_projection_weight" in name:
                weight.data.normal_(std=0.05)
        return model

    with mock.patch.dict(makers.RELEASES, seeing=release), mock.patch.object(makers, "build", build):
        makers.write(folder, "seeing")
    tiny.write_tokenizer(folder, special=[*tiny.SPECIAL, *special], size=511)
    # SmolVLM's vocabulary has a token for two new lines, by which llama.cpp opens an image.
    graph = json.loads((folder / "tokenizer.json").read_text())
    if "ĊĊ" not in graph["model"]["vocab"]:
        graph["model"]["vocab"]["ĊĊ"] = 511
        graph["model"]["merges"].append(["Ċ", "Ċ"])
    (folder / "tokenizer.json").write_text(json.dumps(graph))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def picture(label, seed, size=(64, 64)):
    from PIL import Image, ImageDraw

    chance = random.Random(seed)
    image = Image.new("RGB", size, tuple(each + chance.randint(-30, 30) for each in COLOURS[label]))
    x, y = chance.randrange(size[0] - 12), chance.randrange(size[1] - 12)
    ImageDraw.Draw(image).rectangle((x, y, x + 12, y + 12), "white")
    # Each llama.cpp shrinks a wide image to its overview in its own way, and they agree on a smooth one.
    return image if size[0] < 2 * size[1] else image.resize((4, 2)).resize(size)


def write_table(path, seeds, size=(64, 64)):
    (path.parent / "pictures").mkdir(exist_ok=True)
    rows = [(f"pictures/{seed}.png", list(COLOURS)[seed % 3]) for seed in seeds]
    for seed, (name, label) in zip(seeds, rows, strict=True):
        picture(label, seed, size).save(path.parent / name)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("photo", "label"), *rows])
    return path


def write_config(folder, model, **changes):
    data = {
        "train": write_table(folder / "seen.csv", range(24)),
        "eval": write_table(folder / "unseen.csv", range(50, 59)),
    }
    data |= {"image": "{photo}", "prompt": "My card?"} | changes.pop("data", {})
    train = {"max_steps": 40, "batch_size": 3, "eval_steps": 0} | changes.pop("train", {})
    return tiny.write_config(folder, model, data=data, train=train, **changes)
