"""Draws the pictures of shapes.yaml. A shape's bin follows from its form, whatever its colour, size and place."""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

BINS = {"north": 3, "east": 4, "south": 60}
"""By the number of sides."""
FOLDER = Path(__file__).with_suffix("")


def picture(sides: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (512, 512), tuple(chance.randint(200, 255) for _ in range(3)))
    circle = chance.randint(190, 320), chance.randint(190, 320), chance.randint(110, 180)
    colour = tuple(chance.randint(0, 170) for _ in range(3))
    ImageDraw.Draw(image).regular_polygon(circle, sides, chance.randint(-10, 10), colour)
    return image


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, count in (("train", 30), ("test", 12)):
        rows = [(f"{name}-{number}.png", list(BINS)[number % len(BINS)]) for number in range(count)]
        for file, answer in rows:
            picture(BINS[answer], random.Random(file)).save(FOLDER / file)
        with (FOLDER / f"{name}.csv").open("w", newline="") as table:
            csv.writer(table).writerows([("picture", "bin"), *rows])
