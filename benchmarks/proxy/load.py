"""How many streams one worker keeps on its clock.

    python -m benchmarks.proxy.load 500 500+1500 [-- PROXY OPTIONS]

Each stream is 500 tokens at 50 a second; they all start within three seconds, and so overlap for
seven. With A+B, B more are offered over three seconds once the first A are running.
Tick error is a frame's arrival at the client's kernel against its stream's median phase.
"""

import asyncio
import gc
import json
import os
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.proxy.loopback_rig import (
    characters,
    playing,
    steady_answer,
    upstream_socket,
    watch,
)
from sidelight.proxy.launch import running
from sidelight.proxy.shaping.profiles import PROFILES

OUT = Path(__file__).parents[1] / "out" / "proxy_load.jsonl"
RAMP_S = 3
ANSWER = steady_answer(500)


def tick_errors_ms(seen):
    phases = np.array([at_s * 1000 for at_s, _ in seen.chunks])
    phases -= PROFILES["balanced"].tick_ms * np.arange(len(phases))
    return np.abs(phases - np.median(phases))


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def offer(sock, proxy, waves):
    async def busy_shares():
        await asyncio.sleep(RAMP_S + 1)
        began, before = time.monotonic(), np.array([cpu_s(proxy.process.pid), cpu_s(os.getpid())])
        await asyncio.sleep(5)
        return ([cpu_s(proxy.process.pid), cpu_s(os.getpid())] - before) / (
            time.monotonic() - began
        )

    async with playing(sock, [ANSWER]):
        await asyncio.sleep(0.5)
        clients = [
            watch(proxy.url, after_s=RAMP_S * (wave + n / streams))
            for wave, streams in enumerate(waves)
            for n in range(streams)
        ]
        return await asyncio.gather(busy_shares(), *clients)


def measure(waves, options):
    sock, url = upstream_socket()
    with sock, running(url, "--engine", "vllm", *options) as proxy:
        shares, *seen = uvloop.run(offer(sock, proxy, waves))
        on_time = proxy.metric("tick_error_seconds_bucket", le="0.01")
        on_time /= proxy.metric("tick_error_seconds_count")
        status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    served, (text, _) = [s for s in seen if s.status == 200], characters(ANSWER)
    errors = np.concatenate([tick_errors_ms(s) for s in served])
    return {
        "offered": waves,
        "options": options,
        "served": len(served),
        "refused": sum(s.status == 503 for s in seen),
        "intact": sum(s.whole and characters(s.chunks)[0] == text for s in served),
        "frame_sizes": sorted({len(frame) for s in served for _, frame in s.chunks}),
        "tick_error_ms": {p: round(np.percentile(errors, p), 2) for p in (50, 99, 100)},
        "peak_mb": round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6),
        "within_10_ms_by_its_own_metric": round(on_time, 4),
        "cpu_share": {"proxy": round(shares[0], 2), "rig": round(shares[1], 2)},
    }


if __name__ == "__main__":
    arguments = sys.argv[1:] or ["500"]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    gc.disable()
    OUT.parent.mkdir(exist_ok=True)
    for streams in arguments[:split]:
        line = json.dumps(measure([int(n) for n in streams.split("+")], arguments[split + 1 :]))
        with OUT.open("a") as file:
            print(line, file=file)
        print(line, flush=True)
