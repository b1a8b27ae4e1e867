"""Users' samplers, for the audits to be pointed at."""

import os
import sys

import numpy as np

from sidelight.sampling import nucleus_sizes, sample_top_p

TABLE = np.arange(1 << 16)


def looks_up_its_token(logits, p):
    """The same instructions every time, at an address that follows the logits."""
    return TABLE.take(sample_top_p(logits[None], p, seed=0))


def loops_over_the_nucleus(logits, p):
    return np.sort(logits[: nucleus_sizes(logits, p)], kind="heapsort")


def takes_tensors(logits):
    return logits.softmax(-1).argmax()


def fails(logits, p):
    raise RuntimeError("out of order")


def dies_in_a_child(logits, p):
    if "pytest" not in sys.modules:
        os._exit(1)
