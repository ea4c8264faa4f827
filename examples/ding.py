"""German and English phrases from Frank Richter's Ding dictionary (GPL), and a score for translations."""

import argparse
import random
import re
from collections import Counter
from pathlib import Path

LENGTH = 10


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "file", type=Path, help="the dictionary, /usr/share/trans/de-en in Debian's trans-de-en"
    )
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    return options


def wording(entry):
    """The first one, without remarks in brackets."""
    return " ".join(re.sub(r"[\[{(<].*?[\]})>]", "", entry).split(";")[0].split())


def words(phrase):
    return tuple(re.findall(r"\w+|[?!]", phrase.lower()))


def read(file):
    """Shuffled (German, English) pairs of 4 to LENGTH words, and how many at the front to hold out."""
    pairs = {}
    for line in file.read_text(encoding="utf-8").splitlines():
        german, _, english = line.partition("::")
        for pair in zip(map(wording, german.split("|")), map(wording, english.split("|")), strict=False):
            if all(4 <= len(words(phrase)) <= LENGTH for phrase in pair):
                pairs[words(pair[0])] = pair
    return random.Random(0).sample([*pairs.values()], len(pairs)), min(500, len(pairs) // 5)


def f1(translations, truths):
    """Of the words that translations share with the dictionary's."""
    both = [(Counter(guess), Counter(truth)) for guess, truth in zip(translations, truths, strict=True)]
    return 2 * sum((a & b).total() for a, b in both) / sum((a + b).total() for a, b in both)
