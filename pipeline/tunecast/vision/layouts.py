"""How each family takes an image: its size, the tokens that stand for it, and its pixels.

The tokens are those that llama.cpp puts there, which transformers' processors surround with other white space. So a
model is trained on the prompt that its GGUF will get.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

Size = tuple[int, int]
"""Width and height."""
IMAGE = ""
"""Among a layout's texts, one of the image's own tokens."""


@dataclass(frozen=True)
class Layout:
    """One that keeps an image's shape, in squares of `side` pixels that each become a token."""

    processor: ClassVar[str]
    opening: ClassVar[str]
    closing: ClassVar[str]
    server_options: ClassVar[tuple[object, ...]] = ("--image-min-tokens", 1, "--image-max-tokens", 16384)
    """Under these, llama-server leaves an image of the right size as it is."""
    wrong_in_prebuilt: ClassVar[str | None] = None

    config: dict[str, Any]
    settings: dict[str, Any]
    """The image processor's."""
    longest: int | None

    @property
    def side(self) -> int:
        raise NotImplementedError

    def area(self, pixels: int) -> float:
        """What an image of so many pixels is brought to."""
        raise NotImplementedError

    def size(self, width: int, height: int) -> Size:
        scale = math.sqrt(self.area(width * height) / (width * height))
        scale = min(scale, (self.longest or math.inf) / max(width, height))
        across, down = (max(1, int(each * scale / self.side + 1e-9)) for each in (width, height))
        return across * self.side, down * self.side

    def texts(self, size: Size) -> list[str]:
        return [self.opening, *[IMAGE] * (size[0] * size[1] // self.side**2), self.closing]

    def pixels(self, processor: Any, images: list[Any]) -> dict[str, Any]:
        return dict(processor(images, do_resize=False, return_tensors="pt"))

    def header(self) -> dict[str, Any]:
        """Changes to the projector's."""
        return {}


class Qwen(Layout):
    processor, opening, closing = "Qwen2VLImageProcessorPil", "<|vision_start|>", "<|vision_end|>"

    @property
    def side(self) -> int:
        return int(self.settings["patch_size"] * self.settings["merge_size"])

    def area(self, pixels: int) -> float:
        size = self.settings.get("size") or {}
        least = self.settings.get("min_pixels") or size.get("shortest_edge", 0)
        # llama.cpp stops at 4,096 tokens.
        most = min(self.settings.get("max_pixels") or size.get("longest_edge", math.inf), 4096 * self.side**2)
        return float(min(max(pixels, least), most))


class Gemma4(Layout):
    processor, opening, closing = "Gemma4ImageProcessorPil", "<|image>", "<image|>"
    wrong_in_prebuilt = "lets an image's tokens see later ones in every layer, which Gemma 4 does not"

    @property
    def side(self) -> int:
        return int(self.settings.get("patch_size", 16) * self.settings.get("pooling_kernel_size", 3))

    def area(self, pixels: int) -> float:
        return float(self.settings.get("max_soft_tokens", 280) * self.side**2)


class Gemma3(Layout):
    processor, opening, closing = "Gemma3ImageProcessorPil", "<start_of_image>", "<end_of_image>"
    server_options = ()

    def size(self, width: int, height: int) -> Size:
        return (side := self.config["vision_config"]["image_size"]), side

    def texts(self, size: Size) -> list[str]:
        return [self.opening, *[IMAGE] * self.config.get("mm_tokens_per_image", 256), self.closing]


class Tiled(Layout):
    """SmolVLM's: square tiles, and then the whole image as one more."""

    processor, opening, closing = "Idefics3ImageProcessorPil", "<fake_token_around_image>", "<fake_token_around_image>"
    server_options = ()

    @property
    def side(self) -> int:
        return int(self.config["vision_config"]["image_size"])

    @property
    def _most(self) -> int:
        return max(1, int((self.longest or self.settings["size"]["longest_edge"]) // self.side))

    def size(self, width: int, height: int) -> Size:
        across, down = (math.ceil(self._most * each / max(width, height)) for each in (width, height))
        return across * self.side, down * self.side

    def _tiles(self, size: Size) -> list[tuple[int, int]]:
        across, down = size[0] // self.side, size[1] // self.side
        return [(row, column) for row in range(down) for column in range(across)]

    def texts(self, size: Size) -> list[str]:
        patches = self.side // self.config["vision_config"]["patch_size"] // self.config.get("scale_factor", 2)
        found, tile = [], [IMAGE] * patches**2
        for row, column in self._tiles(size):
            found += (["\n"] if row and not column else []) + [f"{self.opening}<row_{row + 1}_col_{column + 1}>", *tile]
        return [*found, f"\n\n{self.opening}<global-img>", *tile, self.closing]

    def pixels(self, processor: Any, images: list[Any]) -> dict[str, Any]:
        tiles, side = [], self.side
        for image in images:
            tiles += [
                image.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)) for y, x in self._tiles(image.size)
            ]
            tiles.append(image.resize((side, side), processor.resample))
        options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
        return {"pixel_values": processor([tiles], **options)["pixel_values"]}

    def header(self) -> dict[str, Any]:
        return {"clip.vision.preproc_image_size": self._most * self.side}


LAYOUTS: dict[str, type[Layout]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Tiled),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), Qwen),
}
"""By `model_type`."""
