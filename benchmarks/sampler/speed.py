"""Sidelight's sampler against transformers', vLLM's and llama.cpp's: one thread, one run.

The rows are distilgpt2's. No small model has a larger vocabulary, so a wider row is a real one
followed by other real rows lowered by 6, which lengthens the tail and barely moves the nucleus.
vLLM's is timed if it can be imported. Times are the thread's CPU time, since a busy machine would
interrupt the slow contenders most.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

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


def seconds_a_row(step: Callable, logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each batch is copied in just before its step, as a model's last layer would leave it."""
    batch, taken = len(logits), []
    logits[:] = rows[:batch]
    step()  # brings its code back into the cache after the other contenders
    for start in range(0, len(rows), batch):
        logits[:] = rows[start : start + batch]
        began = time.thread_time()
        step()
        taken.append((time.thread_time() - began) / batch)
    return np.array(taken)


def llama_seconds(sampler: LlamaSampler, rows: np.ndarray) -> np.ndarray:
    """llama.cpp samples one row at a time. Filling its candidate array is not counted."""
    taken = []
    for row in rows:
        sampler.load(row)
        began = time.thread_time()
        sampler.step()
        taken.append(time.thread_time() - began)
    return np.array(taken)


def typical(contenders: dict[str, Callable[[], np.ndarray]]) -> dict[str, np.ndarray]:
    """Each row's median over rounds in which the contenders take turns."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    return {name: np.median([taken[name] for taken in rounds], axis=0) for name in contenders}


def steps_on(array: np.ndarray, p: float) -> dict[str, Callable]:
    logits, warper = torch.from_numpy(array), transformers.TopPLogitsWarper(p)
    warp = partial(warper, None) if p < 1 else lambda scores: scores  # as `generate` does
    steps = {
        "sample_top_p": partial(sample_top_p, logits, p),
        "one max pass": partial(array.max, -1),
        "transformers": lambda: torch.multinomial(warp(logits).softmax(-1), 1),
    }
    if find_spec("vllm"):
        from sidelight.nucleus.samplers.vllm import sampling_step

        steps["vLLM"] = sampling_step(array, {"top_p": p}, fixed=False)
        steps["vLLM with the plugin"] = sampling_step(array, {"top_p": p}, fixed=True)
    if p == P:
        steps["seeded"] = partial(sample_top_p, logits, p, seed=np.random.default_rng(0))
        steps["top_p_filter"] = partial(top_p_filter, logits, p)
        steps["the warper alone"] = partial(warp, logits)
    return steps


def steps(rows: np.ndarray, shares: list[float], batches: list[int]) -> None:
    vocabulary = rows.shape[1]
    for p, batch in itertools.product(shares, batches):
        logits = torch.zeros(batch, vocabulary).numpy()
        contenders = {
            name: partial(seconds_a_row, step, logits, rows)
            for name, step in steps_on(logits, p).items()
        }
        chains = {"top-k off": (p, 0), "default chain": (p, 40, 0.05, 0.8)} if batch == 1 else {}
        for (chain, settings), fixed in itertools.product(chains.items(), (False, True)):
            sampler = LlamaSampler(vocabulary, *settings, preloaded=fixed)
            name = f"llama.cpp{' preloaded' * fixed}, {chain}"
            contenders[name] = partial(llama_seconds, sampler, rows)
        each = typical(contenders)
        print(f"{vocabulary:,} tokens, p = {p}, batch of {batch}: mean and median µs a row")
        for name, taken in each.items():
            ratio = taken.mean() / each["sample_top_p"].mean()
            figures = f"{taken.mean() * 1e6:9.1f} {np.median(taken) * 1e6:9.1f} {ratio:8.2f}×"
            print(f"  {name:36}{figures}", flush=True)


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
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--p", type=float, nargs="+", default=[0.1, 0.3, 0.5, 0.7, P, 0.99, 1])
    parser.add_argument("--batch", type=int, nargs="+", choices=[1, 32], default=[1, 32])
    parser.add_argument("--generate", action="store_true", help="also time whole generation")
    given = parser.parse_args()
    cpu.path = cpu.PATHS.index(given.path)
    wide_rows = widened(text_rows(DEFAULT_MODEL), given.vocabulary, np.random.default_rng(0))
    torch.set_num_threads(1)
    print("kernel:", given.path)
    steps(wide_rows, given.p, given.batch)
    if given.generate:
        generate()
