"""What the compiled kernel does with secrets, seen by tools that need no stopwatch."""

import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from sidelight.sampling import _top_p, cpu
from tests.sampling.reference import assert_kept

NATIVE = Path(__file__).parents[2] / "native" / "sampling"
BUILDS = ["gcc -O3", "gcc -O2", "gcc -Os", "clang -O3"]
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return program


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @cache
    def compiled(command):
        compiler, *flags = command.split()
        program = tmp_path_factory.mktemp("harness") / "harness"
        sources = [Path(__file__).with_name("harness.c"), *NATIVE.glob("path*.c")]
        subprocess.run(
            [need(compiler), *flags, f"-I{NATIVE}", *sources, "-lm", "-o", program], check=True
        )
        return program

    return compiled


def under_memcheck(*command):
    return subprocess.run(
        [need("valgrind"), "-q", "--error-exitcode=9", *command], capture_output=True, text=True
    )


@pytest.mark.parametrize("command", BUILDS)
def test_no_branch_or_address_depends_on_tainted_logits(build, command):
    run = under_memcheck(build(command), "taint")
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.split() == [path for path in cpu.PATHS if path != "avx512"]


@pytest.mark.parametrize("command", BUILDS)
@pytest.mark.parametrize(
    ("leak", "report"), [("branch", "Conditional jump"), ("index", "Use of uninitialised value")]
)
def test_taint_catches_the_leaky_controls(build, command, leak, report):
    run = under_memcheck(build(command), "taint", leak)
    assert run.returncode == 9
    assert report in run.stderr


@on_x86_linux
def test_the_fastest_path_runs_the_same_instructions_on_any_logits(build):
    """Valgrind cannot run AVX-512, so this single-steps the real CPU."""

    def hashes(*control):
        return subprocess.check_output([build(BUILDS[0]), "steps", *control], text=True).split()

    first, *rest = hashes()
    assert rest == [first] * 3
    assert len(set(hashes("branch"))) > 1


@on_x86_linux
def test_the_installed_kernel_has_no_masked_or_gathered_memory_access():
    listing = subprocess.check_output([need("objdump"), "-d", _top_p.__file__], text=True)
    masked_memory = re.compile(r"\(%r.*\{%k|gather|scatter|maskmov|vdivp|vdivss")
    assert masked_memory.search("vpaddd (%rax),%zmm1,%zmm2{%k1}")
    assert "{%k" in listing
    assert [line for line in listing.splitlines() if masked_memory.search(line)] == []


@pytest.mark.skipif("neon" in cpu.PATHS, reason="the other tests run NEON natively")
def test_the_neon_path_equals_the_reference_under_emulation(build):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(40, 5003)) * rng.uniform(0, 5, (40, 1))).astype(np.float32)
    rows[::2] = rows[::2].round(1)
    program = build("aarch64-linux-gnu-gcc -O3 -static")
    run = subprocess.run(
        [need("qemu-aarch64"), program, "filter", "5003", "0.9"],
        input=rows.tobytes(),
        capture_output=True,
        check=True,
    )
    assert run.stderr == b"neon"
    filtered = np.frombuffer(run.stdout, dtype=np.float32).reshape(rows.shape)
    for row, kept in zip(rows, np.isfinite(filtered), strict=True):
        assert_kept(row, 0.9, kept)
