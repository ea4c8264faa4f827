"""Look inside GPT-2: find its induction heads, patch every head on a prompt, and steer what it writes."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from tokenizers import Tokenizer

import jaxnet as jn

NAME = "openai-community/gpt2"
gpt2, tokenizer = jn.pretrained(NAME), Tokenizer.from_pretrained(NAME)


def ids(text):
    return np.array([tokenizer.encode(text).ids])


def strongest(scores):
    """The five highest of a (layers, heads) array, as layer.head."""
    return ", ".join(f"{i // 12}.{i % 12} ({scores.flat[i]:.2f})" for i in np.argsort(-scores, None)[:5])


# In a random text that comes twice, an induction head looks at the token after this one's earlier copy.
once = np.random.default_rng(0).integers(1000, 10_000, (4, 25))
twice = np.hstack([np.full((4, 1), 50256), once, once])
patterns = jn.trace(gpt2, twice, only="*/pattern").activations
queries = np.arange(26, 51)
induction = np.array([np.asarray(p)[:, :, queries, queries - 24].mean((0, 2)) for p in patterns.values()])
print("Induction heads:", strongest(induction))

# Which heads, run as for the first prompt, turn the second one's answer from John back to Mary?
clean = ids("When John and Mary went to the store, John gave a drink to")
corrupted = ids("When John and Mary went to the store, Mary gave a drink to")
mary, john = ids(" Mary John")[0]


def lead(logits):
    return logits[:, -1, mary] - logits[:, -1, john]


patched = jn.patch(gpt2, clean, corrupted, lead, at="*/attention/heads", axis=2)
before = lead(gpt2(corrupted)).item()
print(f"Mary's lead is {before:.2f}. Heads raise it by:", strongest(np.array([*patched.values()]) - before))

# The difference between two words' values, added in the middle of the network, pulls the text towards one.
BLOCK = "body/block_6"
words = jn.trace(gpt2, np.vstack([ids("It was a wedding"), ids("It was a meeting")]), only=BLOCK).activations[
    BLOCK
]
direction = 0.4 * (words[0, -1] - words[1, -1])
steered = jn.intervene(gpt2, {BLOCK: lambda h: h + jnp.expand_dims(direction, (0, 1))})
prompt = ids("I went up to my friend and said")
plain, pulled = (jn.generate(model, prompt, max_new_tokens=20)[0] for model in (gpt2, steered))
print(f"Plain:   {tokenizer.decode(plain)!r}\nSteered: {tokenizer.decode(pulled)!r}")

_, (left, right) = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
jn.plots.attention(gpt2, "body/block_5", twice[:1], heads=[5], ax=left)
jn.plots.patching(patched, centre=before, ax=right).figure.savefig("circuits.png")
