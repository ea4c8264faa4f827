"""An embedding that learns to predict a word's company puts related words near each other."""

import numpy as np
from exhibit import main, panels

import jaxnet as jn

KINDS = {
    "animals": "cat dog fox owl",
    "people": "cook nurse pilot judge",
    "eating": "eats chews bites tastes",
    "driving": "drives parks steers washes",
    "food": "bread fish rice soup",
    "vehicles": "bus van cab jeep",
}
SENTENCES = ("animals", "eating", "food"), ("people", "eating", "food"), ("people", "driving", "vehicles")
WORDS = " ".join(KINDS.values()).split()
KIND_OF = np.repeat(range(len(KINDS)), 4)


def experiment(seed):
    rng = np.random.default_rng(seed)
    sentences = [
        [rng.choice(KINDS[kind].split()) for kind in SENTENCES[i]] for i in rng.integers(3, size=2000)
    ]
    ids = np.array([[WORDS.index(word) for word in sentence] for sentence in sentences])
    # Each word predicts the other words of its sentence. The network is never told the kinds.
    x, y = np.tile(ids.ravel(), 2), np.concatenate([np.roll(ids, shift, axis=1).ravel() for shift in (1, 2)])
    net = jn.Sequential(jn.Embedding(len(WORDS), 2), jn.Dense(len(WORDS)))
    model = jn.fit(
        net, x, y, loss=jn.losses.cross_entropy, optimizer=jn.Recipe(0.05), epochs=10, seed=seed
    ).model
    vectors = np.array(model.params["embedding_0"]["w"])
    distances = np.linalg.norm(vectors[:, None] - vectors[None], axis=-1)
    return model, distances.argsort(axis=1)[:, 1]


def show(result):
    model, nearest = result
    print(", ".join(f"{word}: {WORDS[other]}" for word, other in zip(WORDS, nearest, strict=True)))
    print(f"{(KIND_OF[nearest] == KIND_OF).sum()} of {len(WORDS)} nearest neighbours are of the same kind")
    jn.plots.hidden(model, "embedding_0", np.arange(len(WORDS)), KIND_OF, classes=list(KINDS), ax=panels(1))


if __name__ == "__main__":
    main(experiment, show)
