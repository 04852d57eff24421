import argparse
import os

from kit import card

parser = argparse.ArgumentParser(description=card.__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--card", choices=card.CARDS, default="t4")
parser.add_argument("--gb")
parser.add_argument("--dry", action="store_true")
parser.add_argument("command", nargs="+")
asked = parser.parse_args()
os.execvpe(asked.command[0], asked.command, os.environ | card.environment(asked.card, asked.gb, asked.dry))
