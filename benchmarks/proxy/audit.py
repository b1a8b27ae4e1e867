"""An audit of llama.cpp, with speculation and caching on, alone and through the proxy.

    python -m benchmarks.proxy.audit none balanced strict [--effort quick]

Results go to benchmarks/out/proxy-audit-NAME.json, for `sidelight compare`.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path

from sidelight.checks.endpoint.audit import audit_endpoint
from sidelight.files.disk import write_atomic
from sidelight.lab import LabSettings, serve
from sidelight.proxy.launch import running
from sidelight.stats import Plan
from sidelight.stream.client.endpoint import Endpoint

OUT = Path(__file__).parents[1] / "out"
ENGINE = LabSettings(engine="llama-cpp", speculation="lookup", cache="shared", api_keys=("A", "B"))


def audit(url, profile, effort):
    with ExitStack() as stack:
        if profile != "none":
            url = stack.enter_context(running(url, "--profile", profile)).url
        endpoint = stack.enter_context(Endpoint(url, key="A", other_key="B", timeout_s=600))
        return audit_endpoint(endpoint, Plan(), effort=effort)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="+", choices=["none", "balanced", "strict"])
    parser.add_argument("--effort", default="default", choices=["quick", "default"])
    options = parser.parse_args()
    with serve(ENGINE) as engine:
        for profile in options.profiles:
            began, result = time.monotonic(), audit(engine.url, profile, options.effort)
            write_atomic(OUT / f"proxy-audit-{profile}.json", result.model_dump_json())
            requests = result.settings["requests"]
            print(f"{profile}: {requests} requests, {time.monotonic() - began:.0f} s")
            for finding in result.findings:
                print(f"  {finding.check}: {finding.verdict}. {finding.summary}", flush=True)
