"""Run `sidelight audit endpoint` against real engines, for the table in docs/engines.md.

    python -m benchmarks.stream.engine_audits ENGINE... [--effort E] [--timeout S]

Each engine serves SmolLM2 on one thread, from a program on PATH. Results go to out/engines.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from benchmarks.stream.llama_server import (
    LARGE,
    OUT,
    SMALL,
    drafting,
    free_port,
    llama_server,
    running,
)
from sidelight.findings import Result
from sidelight.lab import LabSettings, serve
from sidelight.lab.llama_cpp import gguf_file
from testbed.certificates import certificate

FOLDER = OUT / "engines"
KEYS = ["--api-key-env", "FIRST_KEY", "--other-key-env", "OTHER_KEY"]
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


@contextmanager
def llama_cpp(model, *flags, tls=False):
    trust = []
    if tls:
        key, cert = certificate(FOLDER)
        flags, trust = [*flags, "--ssl-key-file", key, "--ssl-cert-file", cert], ["--ca-file", cert]
    with llama_server(model, *flags, log=FOLDER / "llama.log") as port:
        yield [f"{'https' if tls else 'http'}://127.0.0.1:{port}", *KEYS, *trust]


@contextmanager
def lab(**settings):
    with serve(LabSettings(api_keys=("A", "B"), **settings)) as server:
        yield [server.url, *KEYS]


@contextmanager
def ollama():
    address = f"127.0.0.1:{free_port()}"
    with TemporaryDirectory() as home:
        # Without OLLAMA_NO_CLOUD, it fetches model recommendations from ollama.com as it starts.
        env = os.environ | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": address, "HOME": home}
        modelfile = FOLDER / "Modelfile"
        modelfile.write_text(
            f'FROM {gguf_file(SMALL)}\nPARAMETER num_thread 1\nTEMPLATE """{CHATML}"""\n'
        )
        with running(["ollama", "serve"], FOLDER / "ollama.log", "Listening on", env=env):
            create = ["ollama", "create", "lab", "-f", modelfile]
            subprocess.run(create, env=env, check=True, capture_output=True)
            yield [f"http://{address}"]


@contextmanager
def transformers():
    port = free_port()
    # Without these, it asks PyPI for a newer release and the Hub for a newer model.
    env = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    command = ["transformers", "serve", SMALL, "--host", "127.0.0.1", "--port", port]
    with running(
        [*command, "--dtype", "float32"], FOLDER / "transformers.log", "running on", env=env
    ):
        yield [f"http://127.0.0.1:{port}", "--model", SMALL]


ENGINES = {
    "llama-cpp": lambda: llama_cpp(SMALL),
    "llama-cpp-lookup": lambda: lab(engine="llama-cpp", speculation="lookup"),
    "llama-cpp-draft": lambda: llama_cpp(LARGE, *drafting()),
    "llama-cpp-fixed": lambda: llama_cpp(SMALL, "--no-cache-prompt", "--no-slots", tls=True),
    "builtin": lambda: lab(speculation="lookup", cache="per-key"),
    "ollama": ollama,
    "transformers": transformers,
}


def audit(name, effort, timeout):
    out = FOLDER / f"{name}.json"
    out.unlink(missing_ok=True)
    options = ["--effort", effort, "--timeout", timeout, "--format", "json", "--out", out]
    with ENGINES[name]() as target:
        command = [sys.executable, "-m", "sidelight", "audit", "endpoint", *target, *options]
        start = time.monotonic()
        subprocess.run(command, env=os.environ | {"FIRST_KEY": "A", "OTHER_KEY": "B"}, check=False)
        took_s = time.monotonic() - start
    result = Result.load(out)
    print(f"{name}: {took_s:.0f} s, {result.settings['requests']} requests")
    for finding in result.findings:
        print(f"  {finding.check}: {finding.verdict} ({finding.severity}). {finding.summary}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--timeout", default="60")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for engine in options.engines:
        audit(engine, options.effort, options.timeout)
