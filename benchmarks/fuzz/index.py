"""Fuzz the readers of an index: its manifest, calibration and shards.

    python -m benchmarks.fuzz.index -max_total_time=600

Each input is a list of edits to a valid index. Opening and searching it must give an answer or
a SidelightError.
"""

import json
import sys
import tempfile
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

from benchmarks.fuzz.guidance import instrument
from sidelight.errors import SidelightError
from sidelight.nucleus.index.manifest import MANIFEST, Index
from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.match import fitting, matching
from sidelight.nucleus.match.calibration import CALIBRATION, shipped_calibrations

SHARD = "shard-000001.bin"
SIZES = np.random.default_rng(0).integers(1, 3000, 90)
ODD = [None, True, 0, -1, 1, 17, 2**31, 2**64, 1e-320, 1e308, "", "x", [], {}, {"0": 0}, {"9": 1}]


def valid_index(folder):
    index = Index.create(folder, next(shipped_calibrations()).source)
    index.add([Label("a"), Label("b", 2)], [SIZES, np.array([70_000, 3, 9])])
    fitting.current(index)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def splice(content, data):
    at = data.ConsumeIntInRange(0, len(content))
    return content[:at] + data.ConsumeBytes(data.ConsumeIntInRange(0, 6)) + content[at + 4 :]


def replace_value(node, data):
    if isinstance(node, dict | list) and node and data.ConsumeIntInRange(0, 7):
        key = data.PickValueInList(list(node if isinstance(node, dict) else range(len(node))))
        node[key] = replace_value(node[key], data)
        return node
    if data.ConsumeBool():
        return data.ConsumeIntInRange(-2, 300)
    return json.loads(json.dumps(data.PickValueInList(ODD)))


def edited(data):
    stored = {name: json.loads(VALID[name]) for name in (MANIFEST, CALIBRATION)}
    entry = stored[MANIFEST]["shards"][0]
    cut = 2 * entry["tokens"] + (entry["tokens"] + 7) // 8 + 4 * entry["documents"]
    shard, labels = VALID[SHARD][:cut], json.loads(zlib.decompress(VALID[SHARD][cut:]))
    if data.ConsumeBool():
        labels = replace_value(labels, data)
    shard += zlib.compress(json.dumps(labels).encode())
    for _ in range(data.ConsumeIntInRange(0, 2)):
        shard = splice(shard, data)
    entry["bytes"] = len(shard)
    files = {SHARD: shard}
    for name, fields in stored.items():
        for _ in range(data.ConsumeIntInRange(0, 2)):
            fields = replace_value(fields, data)
        content = json.dumps(fields).encode()
        files[name] = splice(content, data) if data.ConsumeIntInRange(0, 7) == 7 else content
    return files


def one_input(raw):
    for name, content in edited(atheris.FuzzedDataProvider(raw)).items():
        (FOLDER / name).write_bytes(content)
    with suppress(SidelightError):
        index = Index.open(FOLDER)
        calibration = fitting.current(index)
        matching.match(index, SIZES[20:70].astype(float), calibration, calibration.noise, map)
        for shard in index.shards:
            assert len(shard.documents()) == len(shard.labels())


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    FOLDER = Path(tempfile.mkdtemp(prefix="sidelight-fuzz-"))
    VALID = valid_index(FOLDER)
    # The first bytes only choose edits, so short inputs teach the fuzzer nothing.
    instrument("sidelight")
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=256"], one_input)
    atheris.Fuzz()
