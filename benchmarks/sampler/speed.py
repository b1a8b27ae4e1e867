"""Sidelight's sampler against transformers' and llama.cpp's: one thread, real logits, one run.

The rows are distilgpt2's. No small model has a larger vocabulary, so a wider row is a real one
followed by other real rows lowered by 6, which lengthens the tail and barely moves the nucleus.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

from sidelight.files.models import DEFAULT_MODEL, load_causal
from sidelight.nucleus.samplers.llama_cpp import LlamaSampler
from sidelight.nucleus.samplers.sample_text import text_rows
from sidelight.sampling import ConstantTimeTopP, cpu, sample_top_p, top_p_filter

P = 0.9
ROWS, ROUNDS = 64, 3
NEW_TOKENS = 64


def widened(rows: np.ndarray, vocabulary: int, rng: np.random.Generator) -> np.ndarray:
    rows = rows - rows.max(axis=1, keepdims=True)
    first, *rest = (
        rows[rng.choice(len(rows), ROWS, replace=False)]
        for _ in range(-(-vocabulary // rows.shape[1]))
    )
    return np.concatenate([first, *(part - 6 for part in rest)], axis=1)[:, :vocabulary].copy()


def seconds_a_row(step: Callable, rows: np.ndarray, batch: int) -> np.ndarray:
    """Each batch is copied in just before its step, as a model's last layer would leave it."""
    logits, taken = torch.empty(batch, rows.shape[1]), []
    step(logits.zero_())  # brings its code back into the cache after the other contenders
    for start in range(0, len(rows), batch):
        logits.numpy()[:] = rows[start : start + batch]
        began = time.perf_counter()
        step(logits)
        taken.append((time.perf_counter() - began) / batch)
    return np.array(taken)


def llama_seconds(rows: np.ndarray) -> np.ndarray:
    """llama.cpp samples one row at a time. Filling its candidate array is not counted."""
    sampler, taken = LlamaSampler(rows.shape[1], P, top_k=0), []
    for row in rows:
        sampler.load(row)
        began = time.perf_counter()
        sampler.step()
        taken.append(time.perf_counter() - began)
    return np.array(taken)


def steps(real: np.ndarray) -> None:
    warper = transformers.TopPLogitsWarper(P)
    contenders = {
        "filter": lambda logits: top_p_filter(logits, P),
        "warper": lambda logits: warper(None, logits),
        "sample": lambda logits: sample_top_p(logits, P),
        "multinomial": lambda logits: torch.multinomial(warper(None, logits).softmax(-1), 1),
    }
    print("| Vocabulary | Batch | `top_p_filter` | × warper | `sample_top_p` | × warper and "
          "`multinomial` | × llama.cpp, mean | × llama.cpp, median |")  # fmt: skip
    for vocabulary in (real.shape[1], 128_256, 256_000):
        rows = widened(real, vocabulary, np.random.default_rng(0))
        for batch in (1, 32):
            rounds = [
                {name: seconds_a_row(step, rows, batch) for name, step in contenders.items()}
                | {"llama": llama_seconds(rows)}
                for _ in range(ROUNDS)
            ]
            each = {name: np.median([r[name] for r in rounds], axis=0) for name in rounds[0]}
            mean = {name: taken.mean() for name, taken in each.items()}
            print(
                f"| {vocabulary:,} | {batch} | {mean['filter'] * 1e6:.0f} µs "
                f"| {mean['warper'] / mean['filter']:.0f} | {mean['sample'] * 1e6:.0f} µs "
                f"| {mean['multinomial'] / mean['sample']:.0f} "
                f"| {mean['llama'] / mean['sample']:.1f} "
                f"| {np.median(each['llama']) / np.median(each['sample']):.1f} |"
            )


def generate() -> None:
    model, tokenizer = load_causal(DEFAULT_MODEL)
    ways = {
        "transformers": {"do_sample": True, "top_p": P, "top_k": 0},
        "Sidelight": {"do_sample": False, "logits_processor": [ConstantTimeTopP(P)]},
    }
    for batch in (1, 32):
        prompt = tokenizer(["The meeting began with"] * batch, return_tensors="pt")
        length = NEW_TOKENS // (1 if batch == 1 else 8)
        fixed = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
        taken: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, options in ways.items():
                began = time.perf_counter()
                model.generate(**prompt, **fixed, **options)
                taken[name].append(time.perf_counter() - began)
        rates = (f"{name} {batch * length / np.median(s):.0f}" for name, s in taken.items())
        print(f"generate, batch {batch}, tokens a second:", ", ".join(rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=cpu.PATHS, default=cpu.PATHS[0])
    cpu.path = cpu.PATHS.index(parser.parse_args().path)
    logit_rows = text_rows(DEFAULT_MODEL)
    torch.set_num_threads(1)
    print("kernel:", cpu.PATHS[cpu.path])
    steps(logit_rows)
    generate()
