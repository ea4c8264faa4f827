"""Patching each of GPT-2's 144 heads, beside `transformers` with a hook: `python -m benchmarks.patching`.

Each side runs in a new process, so jaxnet's time includes tracing and compiling. Loading is not timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np
from tokenizers import Tokenizer

NAME = "openai-community/gpt2"
PROMPT = "When John and Mary went to the store, {} gave a drink to"


def hooked_sweep(model, clean, corrupted, score, **options) -> np.ndarray:
    """The score with each head's result taken from the clean run, as (layers, heads)."""
    import torch

    projections, kept = [block.attn.c_proj for block in model.transformer.h], []
    heads = model.config.n_head
    size = model.config.n_embd // heads

    def run(ids):
        return model(torch.tensor(ids), use_cache=False, **options).logits

    def patched(layer, head):
        def hook(_, inputs):
            own = slice(head * size, (head + 1) * size)
            inputs[0][..., own] = kept[layer][..., own]

        with projections[layer].register_forward_pre_hook(hook):
            return score(run(corrupted)).mean().item()

    with torch.inference_mode():
        hooks = [p.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])) for p in projections]
        run(clean)
        for hook in hooks:
            hook.remove()
        return np.array([[patched(layer, head) for head in range(heads)] for layer in range(len(kept))])


def measure(side: str, rows: int) -> dict:
    tokenizer = Tokenizer.from_pretrained(NAME)
    clean, corrupted = (np.array([tokenizer.encode(PROMPT.format(n)).ids] * rows) for n in ("John", "Mary"))
    mary, john = tokenizer.encode(" Mary John").ids

    def score(logits):
        return logits[:, -1, mary] - logits[:, -1, john]

    if side == "jaxnet":
        import jaxnet as jn

        model, patch = jn.pretrained(NAME), jn.patch
        start = time.perf_counter()
        scores = np.array([*patch(model, clean, corrupted, score, at="*/attention/heads", axis=2).values()])
    else:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        start = time.perf_counter()
        scores = hooked_sweep(model, clean, corrupted, score, logits_to_keep=int(side == "last logits only"))
    return {"seconds": time.perf_counter() - start, "scores": scores.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1, help="how many prompts")
    parser.add_argument("--side", help="measure this one in this process")
    options = parser.parse_args()
    if options.side:
        return print(json.dumps(measure(options.side, options.rows)))
    results = {side: [] for side in ("jaxnet", "transformers", "last logits only")}
    for _ in range(options.rounds):
        for side, found in results.items():
            command = [
                sys.executable,
                "-m",
                "benchmarks.patching",
                f"--side={side}",
                f"--rows={options.rows}",
            ]
            found.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    ours = statistics.median(result["seconds"] for result in results["jaxnet"])
    for side, found in results.items():
        seconds = statistics.median(result["seconds"] for result in found)
        error = np.abs(np.subtract(found[0]["scores"], results["jaxnet"][0]["scores"])).max()
        print(
            f"{side:18}{seconds:6.1f} s  {seconds / ours:5.2f} of jaxnet's time; scores differ by {error:.1e}"
        )


if __name__ == "__main__":
    main()
