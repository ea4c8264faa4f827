"""Pretrained transformers beside `transformers` on PyTorch: generating, embedding and a LoRA step.

Both get the same weights in float32 and the same ids, and take turns in one process.
"""

import argparse
import pydoc_data.topics
import re
import statistics
import time

import jax
import numpy as np
import optax
import peft
import torch
import transformers
from tokenizers import Tokenizer

import jaxnet as jn
from benchmarks.report import table

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = " ".join(" ".join(pydoc_data.topics.topics.values()).split())  # Python's own manual
PROMPT, NEW = 24, 32
SENTENCES, BATCH = 256, 32
LORA_ROWS, LORA_LENGTH, LORA_STEPS = 4, 64, 6


def seconds(function) -> float:
    time.sleep(0.1)  # the other library's idle threads stop spinning
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(rounds: int, *functions) -> list[float]:
    """Median times, after one call of each that is not counted."""
    times = [[seconds(function) for function in functions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def line(task: str, ours: float, theirs: float) -> list[str]:
    return [task, f"{1e3 * ours:,.1f}", f"{1e3 * theirs:,.1f}", f"{theirs / ours:.2f}"]


def rows_of_text(name: str, rows: int, length: int) -> np.ndarray:
    return np.reshape(Tokenizer.from_pretrained(name).encode(TEXT[:50_000]).ids[: rows * length], (rows, -1))


def generation(name: str, rounds: int):
    model = jn.pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for rows in 1, 8:
        ids = rows_of_text(name, rows, PROMPT)

        def ours(count, ids=ids):
            return jn.generate(model, ids, max_new_tokens=count, end=())

        def theirs(count, ids=torch.tensor(ids)):  # noqa: B008
            options = {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "pad_token_id": 0}
            return peer.generate(ids, max_new_tokens=count, do_sample=False, **options)[:, PROMPT:].numpy()

        cold = seconds(lambda: ours(NEW))
        np.testing.assert_array_equal(ours(NEW), theirs(NEW))
        first, peer_first, whole, peer_whole = race(
            rounds, lambda: ours(1), lambda: theirs(1), lambda: ours(NEW), lambda: theirs(NEW)
        )
        task = f"{name.partition('/')[2]}, {rows} row{'s' * (rows > 1)}"
        yield line(f"{task}: first token", first, peer_first)
        yield line(
            f"{task}: each later token", (whole - first) / (NEW - 1), (peer_whole - peer_first) / (NEW - 1)
        )
        yield [f"{task}: compiling, once", f"{1e3 * (cold - whole):,.0f}", "-", "-"]


def embedding(rounds: int):
    model, peer = jn.pretrained(MINILM), transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(pad_to_multiple_of=16)
    sentences = sorted(re.split(r"(?<=\.) ", TEXT)[:SENTENCES], key=len)  # as sentence-transformers batches
    encoded = (tokenizer.encode_batch(sentences[i : i + BATCH]) for i in range(0, SENTENCES, BATCH))
    batches = [np.array([(e.ids, e.attention_mask) for e in batch]).swapaxes(0, 1) for batch in encoded]

    def means(encode):
        return np.concatenate([(encode(x, m) * m[..., None]).sum(1) / m.sum(1)[:, None] for x, m in batches])

    @torch.inference_mode()
    def theirs():
        return means(lambda ids, mask: peer(torch.tensor(ids), torch.tensor(mask))[0].numpy())

    def ours():
        return means(lambda ids, mask: model(ids, mask=mask))

    np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
    yield line(f"all-MiniLM-L6-v2: embedding {SENTENCES} sentences", *race(rounds, ours, theirs))


def lora(rounds: int):
    """Rank 8 on queries and values, with Adam. The time of `fit` includes all its preparation."""
    ids = rows_of_text(SMOL, LORA_ROWS * LORA_STEPS, LORA_LENGTH + 1)
    model = jn.lora(jn.pretrained(SMOL), ["*/query", "*/value"], rank=8)
    peer = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        peft.LoraConfig(r=8, lora_alpha=8, target_modules=["q_proj", "v_proj"]),
    ).train()
    adam = torch.optim.Adam([weight for weight in peer.parameters() if weight.requires_grad], 1e-4)

    def ours():
        options = {"optimizer": optax.adam(1e-4), "batch_size": LORA_ROWS, "epochs": 1, "progress": False}
        run = jn.fit(
            model, ids[:, :-1], ids[:, 1:], loss=jn.losses.cross_entropy, trainable="*lora*", **options
        )
        jax.block_until_ready(run.model)

    def theirs():
        for batch in torch.tensor(ids).split(LORA_ROWS):
            logits = peer(batch[:, :-1], use_cache=False).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
            adam.step()
            adam.zero_grad()

    times = (total / LORA_STEPS for total in race(rounds, ours, theirs))
    yield line(f"SmolLM2-135M-Instruct: a LoRA step on {LORA_ROWS} x {LORA_LENGTH} tokens", *times)


def main() -> None:
    tasks = {
        "gpt2": lambda rounds: generation(GPT2, rounds),
        "smollm2": lambda rounds: generation(SMOL, rounds),
        "embedding": embedding,
        "lora": lora,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tasks, default=[*tasks])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lines = [row for name in args.only for row in tasks[name](args.rounds)]
    print(table("Task, jaxnet (ms), transformers (ms), Ratio", lines))


if __name__ == "__main__":
    main()
