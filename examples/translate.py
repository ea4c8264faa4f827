"""German to English with an encoder, a decoder and attention between them.

It learns from the example sentences and phrases in Frank Richter's Ding dictionary (GPL). They are far too
few for a useful translator, but enough to see one begin to work.
"""

import ding
from decoding import END, PAD, START, UNKNOWN, Vocabulary

import jaxnet as jn

LENGTH, WIDTH = ding.LENGTH, 128
options = ding.arguments(__doc__)
phrases, held = ding.read(options.file)
sources, targets = ([ding.words(pair[side]) for pair in phrases] for side in (0, 1))
german, english = Vocabulary(sources[held:], 8000), Vocabulary(targets[held:], 4000)
source, target = german.encode(sources, LENGTH), english.encode(targets, LENGTH)


@jn.graph
def net(source, previous):
    words = jn.Sequential(jn.Embedding(len(german.words), WIDTH), jn.Dropout(0.1))(source, name="german")
    read = jn.Bidirectional(jn.GRU(WIDTH // 2, return_sequences=True))(words, name="encoder")
    memory = jn.Sequential(jn.Add(), jn.LayerNorm())(words, read, name="memory")
    h = jn.Embedding(len(english.words), WIDTH)(previous, name="english")
    h = jn.GRU(WIDTH, return_sequences=True)(h, name="decoder")
    found = jn.Attention(4)(h, memory, name="attention")
    h = jn.Sequential(jn.Add(), jn.LayerNorm(), jn.Dropout(0.2))(h, found, name="both")
    return jn.Unembedding(len(english.words))(h, name="logits", shares="english")


x, y = {"source": source[held:], "previous": target[held:, :-1]}, target[held:, 1:]
model = jn.fit(
    net,
    x,
    y,
    mask={"source": x["source"] != PAD, "previous": (x["previous"] != PAD) & (y != PAD)},
    sample_weight=y != UNKNOWN,  # or the safest guess would always be "some rare word"
    loss=jn.losses.CrossEntropy(label_smoothing=0.1),
    optimizer=jn.Recipe(learning_rate=0.008),
    epochs=4 if options.quick else 10,
    batch_size=64,
).model

test = source[:held]
guesses = jn.generate(model, test, mask=test != PAD, start=START, end=END, max_new_tokens=LENGTH + 1)
translations = [english.decode(row) for row in guesses]
for original, translation, truth in zip(sources[:5], translations, targets, strict=False):
    print(*original, "->", *translation, "|", *truth)

known = {row: {*sources[row]} for row in range(held, len(sources))}
nearest = [
    max(known, key=lambda k, s=s: len(known[k].intersection(s)) / (len(sources[k]) + len(s)))
    for s in sources[:held]
]
score, baseline = (ding.f1(found, targets[:held]) for found in (translations, [targets[k] for k in nearest]))
print(f"word F1 on {held} of {len(phrases):,} pairs {score:.2f}; the nearest known sentence's {baseline:.2f}")
