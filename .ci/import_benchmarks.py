"""Import every benchmark. No test does, so a renamed module would otherwise break them unseen."""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    sys.modules["atheris"] = Mock()  # only those who fuzz install it
    for path in sorted(ROOT.glob("benchmarks/**/*.py")):
        if not path.is_relative_to(ROOT / "benchmarks" / "out"):
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
