"""German to English with an encoder, a decoder and attention between them.

It learns from the example sentences and phrases in Frank Richter's Ding dictionary (GPL). They are far too
few for a useful translator, but enough to see one begin to work.
"""

import argparse
import random
import re
from collections import Counter
from pathlib import Path

from decoding import PAD, UNKNOWN, Vocabulary, greedy

import jaxnet as jn

LENGTH, WIDTH = 10, 128
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, help="the dictionary, /usr/share/trans/de-en in Debian's trans-de-en")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
if not options.file.is_file():
    parser.error(f"there is no file {options.file}")


def words(entry):
    """Of its first wording, without remarks in brackets."""
    return tuple(re.findall(r"\w+|[?!]", re.sub(r"[\[{(<].*?[\]})>]", "", entry).split(";")[0].lower()))


pairs = {}
for line in options.file.read_text(encoding="utf-8").splitlines():
    german, _, english = line.partition("::")
    for source, target in zip(map(words, german.split("|")), map(words, english.split("|")), strict=False):
        if min(len(source), len(target)) >= 4 and max(len(source), len(target)) <= LENGTH:
            pairs[source] = target
sources = random.Random(0).sample([*pairs], len(pairs))
held = min(500, len(pairs) // 5)
german, english = Vocabulary(sources[held:], 8000), Vocabulary(map(pairs.get, sources[held:]), 4000)
source, target = german.encode(sources, LENGTH), english.encode(map(pairs.get, sources), LENGTH)

net = jn.Graph(
    [
        jn.Node("german", jn.Sequential(jn.Embedding(len(german.words), WIDTH), jn.Dropout(0.1)), "source"),
        jn.Node("encoder", jn.Bidirectional(jn.GRU(WIDTH // 2, return_sequences=True)), "german"),
        jn.Node("memory", jn.Sequential(jn.Add(), jn.LayerNorm()), ("german", "encoder")),
        jn.Node("english", jn.Embedding(len(english.words), WIDTH), "previous"),
        jn.Node("decoder", jn.GRU(WIDTH, return_sequences=True), "english"),
        jn.Node("attention", jn.Attention(4), ("decoder", "memory")),
        jn.Node("both", jn.Sequential(jn.Add(), jn.LayerNorm(), jn.Dropout(0.2)), ("decoder", "attention")),
        jn.Node("logits", jn.Unembedding(len(english.words)), "both", shares="english"),
    ],
    inputs=("source", "previous"),
)
x, y = {"source": source[held:], "previous": target[held:, :-1]}, target[held:, 1:]
model = jn.fit(
    net,
    x,
    y,
    mask={"source": x["source"] != PAD, "previous": y != PAD},
    sample_weight=y != UNKNOWN,  # or the safest guess would always be "some rare word"
    loss=jn.losses.CrossEntropy(label_smoothing=0.1),
    optimizer=jn.Recipe(learning_rate=0.008),
    epochs=4 if options.quick else 10,
    batch_size=64,
).model

test = source[:held]
guesses = greedy(
    lambda ids: model({"source": test, "previous": ids}, mask={"source": test != PAD}), held, LENGTH
)
translations = [english.decode(row) for row in guesses]
for original, translation in zip(sources[:5], translations, strict=False):
    print(*original, "->", *translation, "|", *pairs[original])


def f1(translations):
    """Of the words that translations share with the dictionary's."""
    both = [(Counter(guess), Counter(pairs[s])) for guess, s in zip(translations, sources, strict=False)]
    return 2 * sum((a & b).total() for a, b in both) / sum((a + b).total() for a, b in both)


known = {sentence: {*sentence} for sentence in sources[held:]}
nearest = [
    max(known, key=lambda k, s=s: len(known[k].intersection(s)) / (len(k) + len(s))) for s in sources[:held]
]
score, baseline = f1(translations), f1(map(pairs.get, nearest))
print(f"word F1 on {held} of {len(pairs):,} pairs {score:.2f}; the nearest known sentence's {baseline:.2f}")
