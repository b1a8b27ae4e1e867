import shutil
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def _on_linux():
    if sys.platform != "linux":
        pytest.skip("preloading needs Linux")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    def build(name, source, *flags):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        program = tmp_path_factory.mktemp("built") / name
        command = ["cc", "-o", program, "-x", "c", "-", "-x", "none", *map(str, flags)]
        subprocess.run(command, input=source, text=True, check=True)
        return program

    return build
