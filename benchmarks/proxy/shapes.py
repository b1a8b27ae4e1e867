"""What an observer with a perfect clock learns: recorded answers, shaped on a virtual one.

    python -m benchmarks.proxy.shapes [TOKENS_A_SECOND]...

All that the network sees is then the request's size and each frame's size and tick. The classifier
is a table from that view to the labels of the other groups' answers that looked the same.
The answers are those of `benchmarks.stream.record_streams --no-draft`, at one steady pace.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from sidelight.protocols.wire_json import dump, padded_size
from sidelight.proxy.shaping.profiles import PROFILES
from sidelight.proxy.shaping.replay import replay

RECORDINGS = Path(__file__).parents[1] / "out" / "recordings"
FIRST_TOKEN_S, FOLDS = 0.15, 10


def paced(name, rate):
    for row in map(json.loads, (RECORDINGS / f"{name}.jsonl").read_text().splitlines()):
        if row["finish_reason"] == "stop":
            events = "".join(text for _, text in row["reads"]).split("\n\n")[:-1]
            reads = [(FIRST_TOKEN_S + n / rate, f"{e}\n\n".encode()) for n, e in enumerate(events)]
            message = {"role": "user", "content": row["prompt"]}
            request = dump({"model": "lab", "stream": True, "messages": [message]})
            yield row | {"reads": reads, "request": len(request)}


def held_out_votes(rows, views):
    folds = [int(row["group"]) % FOLDS for row in rows]
    tables = defaultdict(lambda: defaultdict(Counter))
    for row, view, fold in zip(rows, views, folds, strict=True):
        for other in set(folds) - {fold}:
            tables[other][view][row["label"]] += 1
    return [tables[fold][view] for view, fold in zip(views, folds, strict=True)]


def scored(rows, views):
    labels, votes = [row["label"] for row in rows], held_out_votes(rows, views)
    counts = Counter(labels)
    if len(counts) > 2:
        right = 0
        for label, vote in zip(labels, votes, strict=True):
            best = [name for name in counts if vote[name] == max(vote.values(), default=0)]
            right += (label in best) / len(best)  # a tie is broken at random
        return f"{right / len(rows):.1%} (chance {1 / len(counts):.1%})"
    rarer, levels = min(sorted(counts), key=counts.get), defaultdict(Counter)
    for label, vote in zip(labels, votes, strict=True):
        levels[round((vote[rarer] + 1) / (vote.total() + 2), 1)][label == rarer] += 1
    area, flagged = 0, Counter()
    for level in sorted(levels, reverse=True):
        flagged += levels[level]
        area += levels[level][True] / counts[rarer] * flagged[True] / flagged.total()
    return f"AUPRC {area:.1%} (chance {counts[rarer] / len(rows):.1%})"


def report(rows, profile):
    shapes = [tuple((at_s, len(f)) for at_s, f in replay(row["reads"], profile)) for row in rows]
    pairs = list(zip(rows, shapes, strict=True))
    padded = scored(rows, [(padded_size(row["request"]), shape) for row, shape in pairs])
    bare = scored(rows, [(row["request"], shape) for row, shape in pairs])
    before = sum(row["request"] + sum(len(data) for _, data in row["reads"]) for row in rows)
    after = sum(padded_size(row["request"]) + sum(n for _, n in shape) for row, shape in pairs)
    start_s, end_s = (median(s[n][0] - r["reads"][n][0] for r, s in pairs) for n in (0, -1))
    return (
        f"{len(set(shapes))} shapes; padded {padded}; not padded {bare}; "
        f"{after / before:.1f}× the bytes; starts {start_s:.2f} s and ends {end_s:.1f} s later"
    )


if __name__ == "__main__":
    for rate in sys.argv[1:] or ["24"]:
        for name in ("topics", "fifty-0.3"):
            rows = list(paced(name, int(rate)))
            print(f"{name}, {len(rows)} answers at {rate} tokens a second")
            for key, profile in PROFILES.items():
                print(f"  {key}: {report(rows, profile)}", flush=True)
