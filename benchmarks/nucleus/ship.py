"""Calibrate an index, and make that the calibration shipped for its model and p.

python benchmarks/nucleus/ship.py INDEX
"""

import sys
from pathlib import Path

from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.match import fitting
from sidelight.nucleus.match.calibration import Noise

SHIPPED = Path(__file__).parents[2] / "src" / "sidelight" / "nucleus/match/calibrations"

if __name__ == "__main__":
    index = Index.open(Path(sys.argv[1]))
    calibration = fitting.calibrate(index, Noise())
    if calibration.shipped:
        sys.exit(f"{index.folder} is too small to calibrate")
    model, p = index.source.model.rpartition("/")[2], index.source.top_p
    named = calibration.model_copy(update={"shipped": f"{model}, p = {p:g}", "index_state": ""})
    named.save(SHIPPED / f"{model}-p{p:g}.json")
