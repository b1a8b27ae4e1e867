"""The layouts in examples/deploy, with the real gateways and llama.cpp.

    python -m benchmarks.proxy.gateways LAYOUT... [--audit] [--checks NAMES] [--light]

For each, it reads from the engine's own counter how many tokens a prompt cost when it was new,
repeated under the same key, and repeated under another. It then checks the frames on the last hop,
and with --audit runs the default audit as a client. `nginx`, `envoy` and `litellm` must be on PATH.
`litellm-one-key` is the control: LiteLLM in front of a default proxy, which merges the tenants.
--light serves a tiny model with random weights, on which an audit takes seconds of the CPU.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import yaml

from benchmarks.proxy.real_engines import llama_cpp
from benchmarks.stream.llama_server import SMALL, free_port
from sidelight.probes.process import launched
from sidelight.proxy.launch import running
from sidelight.stream.client import prompts
from testbed.certificates import certificate

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"
OUT = Path(__file__).parents[1] / "out"
KEYS = {"KEY_A": "sk-tenant-a", "KEY_B": "sk-tenant-b"}
NGINX = """daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t; include site.conf;
}"""
# LiteLLM's own keys need a database, so a hook stands in for its table of keys.
LITELLM_AUTH = f"""from fastapi import HTTPException
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    if api_key not in {list(KEYS.values())}:
        raise HTTPException(401, "unknown key")
    return UserAPIKeyAuth(api_key=api_key)
"""


def example(name, changes):
    text = (DEPLOY / name).read_text()
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, str(new))
    return text


@contextmanager
def serving(command, url, folder, environment=None):
    def answers():
        with suppress(httpx.TransportError), client_for(folder) as client:
            return client.get(f"{url}/v1/models", headers=bearer("KEY_A")).is_success
        return False

    program = shutil.which(command[0], path=f"{os.environ['PATH']}:/usr/sbin") or command[0]
    with launched(command[0], [program, *map(str, command[1:])], environment) as process:
        process.wait_for(lambda: answers() or time.sleep(1), 900)
        yield url


def tls_files(folder):
    return {"/etc/ssl/certs/llm.pem": folder / "cert", "/etc/ssl/private/llm.key": folder / "key"}


def nginx(proxy, folder):
    port = free_port()
    changes = {"127.0.0.1:8000": proxy[len("http://") :], "listen 443": f"listen 127.0.0.1:{port}"}
    (folder / "site.conf").write_text(example("nginx.conf", changes | tls_files(folder)))
    (folder / "main.conf").write_text(NGINX)
    command = ["nginx", "-p", folder, "-c", "main.conf", "-e", "stderr"]
    return serving(command, f"https://127.0.0.1:{port}", folder)


def envoy(proxy, folder):
    port = free_port()
    changes = {
        "port_value: 8000": f"port_value: {httpx.URL(proxy).port}",
        "0.0.0.0, port_value: 443": f"127.0.0.1, port_value: {port}",
    }
    (config := folder / "envoy.yaml").write_text(example("envoy.yaml", changes | tls_files(folder)))
    command = ["envoy", "-c", config, "--concurrency", 1, "--disable-hot-restart"]
    return serving(command, f"https://127.0.0.1:{port}", folder)


def litellm(name, changes, folder):
    port, config = free_port(), folder / "litellm.yaml"
    (folder / "keys.py").write_text(LITELLM_AUTH)
    settings = yaml.safe_load(example(name, changes))
    settings.setdefault("general_settings", {})["custom_auth"] = "keys.check"
    config.write_text(yaml.safe_dump(settings))
    own = {"ENGINE_KEY": "one-for-all", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    own |= {"LITELLM_MASTER_KEY": f"sk-{os.urandom(24).hex()}"}
    command = ["litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    return serving(command, f"http://127.0.0.1:{port}", folder, os.environ | own)


def lay_out(layout, engine, folder, stack):
    """The clients' address, and the proxy that isolates them."""
    start = stack.enter_context
    if layout in ("nginx", "envoy"):
        proxy = start(running(engine))
        return start((nginx if layout == "nginx" else envoy)(proxy.url, folder)), proxy
    if layout == "litellm-behind":
        gateway = start(litellm("litellm-behind.yaml", {"http://127.0.0.1:8080": engine}, folder))
        proxy = start(running(gateway))
        return proxy.url, proxy
    if layout == "litellm-one-key":
        proxy = start(running(engine))
        changes = {"http://127.0.0.1:8080": proxy.url}
        return start(litellm("litellm-behind.yaml", changes, folder)), proxy
    options = ("--profile", "off", "--tenant-header", "x-litellm-user_api_key_hash")
    inner = start(running(engine, *options))
    gateway = start(litellm("litellm-in-front.yaml", {"http://127.0.0.1:8001": inner.url}, folder))
    return start(running(gateway, "--isolation", "off")).url, inner


def client_for(folder):
    verify = ssl.create_default_context(cafile=folder / "cert")
    return httpx.Client(verify=verify, trust_env=False, timeout=600)


def bearer(name):
    """Every client also claims to be the first tenant, in the header that LiteLLM sets."""
    claim = hashlib.sha256(KEYS["KEY_A"].encode()).hexdigest()
    return {"authorization": f"Bearer {KEYS[name]}", "x-litellm-user_api_key_hash": claim}


def requests(prompt):
    messages = [{"role": "user", "content": prompt}]
    return {
        "chat/completions": {"messages": messages, "max_tokens": 1},
        "completions": {"prompt": prompt, "max_tokens": 1},
        "responses": {"input": prompt, "max_output_tokens": 1},
        "messages": {"messages": messages, "max_tokens": 1},
    }


def tokens_read(client, url, engine, api):
    """For a new prompt, the same again, and the same under the other key."""

    def counter():
        page = client.get(f"{engine}/metrics").text
        return int(float(re.search(r"(?m)^llamacpp:prompt_tokens_total (\S+)", page)[1]))

    body, counts = requests(prompts.words(np.random.default_rng(), 100))[api], []
    for key in ("KEY_A", "KEY_A", "KEY_B"):
        before = counter()
        response = client.post(
            f"{url}/v1/{api}", json={"model": "lab", **body}, headers=bearer(key)
        )
        if not response.is_success:
            return f"{response.status_code}: {response.text.strip()[:300]}"
        counts.append(counter() - before)
    return counts


def piece_sizes(client, url):
    body = requests("Count to twenty.")["chat/completions"] | {"max_tokens": 24, "stream": True}
    with client.stream(
        "POST", f"{url}/v1/chat/completions", json={"model": "lab", **body}, headers=bearer("KEY_A")
    ) as response:
        return sorted({len(piece) for piece in response.iter_raw()})


def audit(layout, url, folder, checks):
    path, began = OUT / f"proxy-gateway-{layout}.json", time.monotonic()
    command = [sys.executable, "-m", "sidelight", "audit", "endpoint", url, "--format", "json"]
    command += ["--api-key-env", "KEY_A", "--other-key-env", "KEY_B", "--out", str(path)]
    command += ["--ca-file", str(folder / "cert"), *(["--checks", checks] if checks else [])]
    status = subprocess.run(command, env=os.environ | KEYS, check=False).returncode
    verdicts = {each["check"]: each["verdict"] for each in json.loads(path.read_text())["findings"]}
    return {"exit_status": status, "seconds": round(time.monotonic() - began), **verdicts}


def tiny_model():
    """It is biased against tokens that are part of a character, at which llama.cpp's chat fails."""
    if not (folder := OUT / "tiny-text-llama").exists():
        import transformers

        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "head_dim": 32,
            "num_hidden_layers": 2,
        }
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(SMALL, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
        is_partial = ["\ufffd" in tokenizer.decode([token]) for token in range(config.vocab_size)]
        shared_direction = model.get_input_embeddings().weight.data[:, 0]
        shared_direction[:], shared_direction[is_partial] = 0.3, -0.3
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def measure(layout, engine, *, with_audit, checks):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        for made, name in zip(certificate(folder), ("key", "cert"), strict=True):
            Path(made).rename(folder / name)
        url, proxy = lay_out(layout, engine, folder, stack)
        client = stack.enter_context(client_for(folder))
        read = {api: tokens_read(client, url, engine, api) for api in requests("")}
        row = {"layout": layout, "tokens_read": read, "piece_sizes": piece_sizes(client, url)}
        row["shared_key_alerts"] = proxy.metric("alerts_total", kind="shared_key")
        print(json.dumps(row), flush=True)
        if with_audit:
            found = audit(layout, url, folder, checks)
            print(json.dumps({"layout": layout, "audit": found}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    layouts = ["nginx", "envoy", "litellm-behind", "litellm-in-front", "litellm-one-key"]
    parser.add_argument("layouts", nargs="+", choices=layouts)
    parser.add_argument("--audit", action="store_true")
    parser.add_argument("--checks")
    parser.add_argument("--light", action="store_true")
    options = parser.parse_args()
    with llama_cpp("--metrics", model=tiny_model() if options.light else SMALL) as llama:
        for each in options.layouts:
            measure(each, llama, with_audit=options.audit, checks=options.checks)
