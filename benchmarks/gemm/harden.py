"""What `harden` costs, against the same BLAS unhardened and against torch's default path.

python benchmarks/gemm/harden.py [--tile ROWS COLUMNS DEPTH] [resnet prefill decode]
"""

import argparse
import copy
import time
from functools import cache
from statistics import median

import torch
import transformers

from sidelight.gemm.hardening.wrapper import harden


@cache
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224)
    return model, lambda model: model(image).logits


def prefill():
    tokens = torch.randint(50257, (1, 256))
    return gpt2(), lambda model: model(tokens).logits


def decode():
    tokens = torch.randint(50257, (1, 65))
    prompt = gpt2()(tokens[:, :-1])
    # transformers has had two names for it.
    name = "cache" if "cache" in prompt else "past_key_values"

    def step(model):
        logits = model(tokens[:, -1:], **{name: prompt[name]}).logits
        prompt[name].crop(-1)
        return logits

    return gpt2(), step


def measure(model, query, tile, rounds):
    hardened = harden(copy.deepcopy(model), tile=tile)
    paths = {"default": (model, True), "same BLAS": (model, False), "hardened": (hardened, False)}
    times, answers = {name: [] for name in paths}, {}
    for _ in range(1 + rounds):
        for name, (runner, onednn) in paths.items():
            torch.backends.mkldnn.enabled = onednn
            torch.backends.nnpack.set_flags(onednn)
            began = time.thread_time()
            answers[name] = query(runner)
            times[name].append(time.thread_time() - began)
    default, blas, tiled = (median(taken[1:]) for taken in times.values())
    error = (answers["hardened"] - answers["default"]).abs().max() / answers["default"].abs().max()
    return (
        f"{tiled * 1e3:.0f} ms, {tiled / blas:.2f}x the same BLAS ({blas * 1e3:.0f} ms), "
        f"{tiled / default:.2f}x the default ({default * 1e3:.0f} ms); "
        f"{hardened.tiles_used:,} tiles; relative error {error:.0e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet", "prefill", "decode"])
    parser.add_argument("--tile", type=int, nargs=3, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name in options.workloads:
        model, query = {"resnet": resnet, "prefill": prefill, "decode": decode}[name]()
        for tile in options.tile or [None]:
            print(name, tile or "", measure(model, query, tile, options.rounds), flush=True)


if __name__ == "__main__":
    main()
