"""Writes the rows of dpo.yaml, grpo.yaml and shapes.yaml into `generated`."""

import csv
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).with_name("generated")
BINS = {"north": 3, "east": 4, "south": 60}
"""A shape's bin follows from its number of sides, whatever its colour, size and place."""
ITEMS = "kettle lamp jacket chair phone blender rug backpack printer mirror tent watch toaster desk helmet".split()  # noqa: SIM905
TROUBLES = ("arrived broken", "never came", "is the wrong colour", "stopped working", "is too small", "has a scratch")
REQUESTS = ("My {} {}.", "Hello, the {} I bought {}.", "The new {} {}. Please help.")
ASKING = ("What is the order number of the {}?", "Which order was the {} in?", "May I have the {}'s order number?")
PROMISING = (
    "I am sorry. We will send you a new {}.",
    "I will refund the {} today.",
    "Sorry about that. The {} will be replaced.",
)


def write(name: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with (FOLDER / name).open("w", newline="") as table:
        csv.writer(table).writerows([header, *rows])


def picture(sides: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (512, 512), tuple(chance.randint(200, 255) for _ in range(3)))
    circle = chance.randint(190, 320), chance.randint(190, 320), chance.randint(110, 180)
    colour = tuple(chance.randint(0, 170) for _ in range(3))
    ImageDraw.Draw(image).regular_polygon(circle, sides, chance.randint(-10, 10), colour)
    return image


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, count in (("train", 30), ("test", 12)):
        shapes = [(f"{name}-{number}.png", list(BINS)[number % len(BINS)]) for number in range(count)]
        for file, answer in shapes:
            picture(BINS[answer], random.Random(file)).save(FOLDER / file)
        write(f"shapes-{name}.csv", ("picture", "bin"), shapes)

    asked = [(form.format(item, trouble), item) for form in REQUESTS for item in ITEMS for trouble in TROUBLES]
    write("prompts.csv", ("prompt", "answer"), asked)
    pick = random.Random(0).choice
    pairs = [(text, pick(PROMISING).format(item), pick(ASKING).format(item)) for text, item in asked]
    write("pairs.csv", ("prompt", "chosen", "rejected"), pairs)
