"""Fuzz the reader of traces of nucleus sizes, and the matching of whatever it accepts.

python -m benchmarks.fuzz.size_trace -max_total_time=600
"""

import json
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import atheris
import numpy as np

from benchmarks.fuzz.guidance import instrument
from sidelight.errors import SidelightError
from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.match import fitting, matching
from sidelight.nucleus.match.calibration import shipped_calibrations
from sidelight.nucleus.match.trace import TraceFile

SIZES = np.random.default_rng(0).integers(1, 3000, 120)
FIELDS = ["version", "model", "top_p", "p", "weights", "tokenizer", "sizes", "Sizes", "measured"]
ODD = [None, True, 0, -1, 10**400, 1e-320, 1e18, -1e18, "", "\0", [], [[]], {}]


def content(data):
    """Raw bytes, or a true trace with its values, fields, encoding and bytes disturbed."""
    if not data.ConsumeIntInRange(0, 3):
        return data.ConsumeBytes(4096)
    scale = data.PickValueInList([1, -1, 0, 1e-322, 1e-9, 1e14])
    sizes = (scale * SIZES[: data.ConsumeIntInRange(0, 70)]).tolist()
    for _ in range(data.ConsumeIntInRange(0, 4)):
        value = data.ConsumeFloat() if data.ConsumeBool() else data.PickValueInList(ODD)
        sizes.insert(data.ConsumeIntInRange(0, len(sizes)), value)
    fields = {"sizes": sizes}
    for _ in range(data.ConsumeIntInRange(0, 2)):
        fields[data.PickValueInList(FIELDS)] = data.PickValueInList(ODD)
    encoded = json.dumps(fields).encode(data.PickValueInList(["utf-8", "utf-8-sig", "utf-16"]))
    at = data.ConsumeIntInRange(0, len(encoded))
    return encoded[:at] + data.ConsumeBytes(data.ConsumeIntInRange(0, 3)) + encoded[at:]


def one_input(raw):
    PATH.write_bytes(content(atheris.FuzzedDataProvider(raw)))
    with suppress(SidelightError):
        file = TraceFile.read(PATH)
        file.check_source(INDEX.source)
        answer = matching.match(INDEX, file.series(), CALIBRATION, CALIBRATION.noise, map)
        json.dumps(asdict(answer), allow_nan=False)
        file.errors()


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    PATH = Path(tempfile.mkdtemp(prefix="sidelight-fuzz-"), "trace.json")
    INDEX = Index.create(PATH.parent, next(shipped_calibrations()).source)
    INDEX.add([Label("a")], [SIZES])
    CALIBRATION = fitting.current(INDEX)
    # The first bytes only choose edits, so short inputs teach the fuzzer nothing.
    instrument("sidelight")
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=256"], one_input)
    atheris.Fuzz()
