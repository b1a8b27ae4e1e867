"""What a packet capture tells with no proxy, with the proxy alone, and through the link.

    python -m benchmarks.link.leakage record    # one more batch, of under three minutes
    python -m benchmarks.link.leakage score

The engine is llama.cpp, the client is `openai`'s, and all three paths pass nginx with TLS. The
proxy and `connect` have their default settings. Each trial has a port, and so a link, of its own,
and its capture runs from the handshake to the close. tcpdump needs the right to capture loopback.
"""

import pickle
import random
import ssl
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks.link import rig
from sidelight.proxy.link import rates

SETTINGS = ("no proxy", "proxy", "link")
PORTS = {name: range(25100 + 150 * n, 25250 + 150 * n) for n, name in enumerate(SETTINGS)}
CONNECT_PORTS = range(25550, 25700)
ALL_PORTS = range(25100, 25550)
WANTED = {"no proxy": (200, 30), "proxy": (200, 30), "link": (500, 150)}
"""Trials of single prompts, and pairs of an agent loop and a long answer."""
AT_ONCE, LINKS_FOR_S = 4, 100
ENGINE_FLAGS = ("-np", str(AT_ONCE), "--cache-ram", "0")
AILMENTS = """asthma migraine diabetes insomnia eczema arthritis anaemia depression gout bronchitis
shingles vertigo hypertension acne influenza tinnitus ulcers anxiety psoriasis pneumonia epilepsy
glaucoma hepatitis sciatica measles""".split()  # noqa: SIM905
PLACES = """Portugal Japan Canada Morocco Iceland Peru Vietnam Greece Kenya Norway Mexico Ireland
Australia Egypt Croatia Thailand Chile Scotland Turkey Nepal Austria Cuba Jordan Finland
Korea""".split()  # noqa: SIM905
PROMPTS = [f"Explain how doctors treat {ailment}." for ailment in AILMENTS]
PROMPTS += [
    f"I am going to {place} for a week. Explain what I should see there." for place in PLACES
]


def ask(client, messages, max_tokens, until=None):
    """The text, and when its first token came."""
    text, first = "", None
    with client.chat.completions.create(
        model="lab",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0.3,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as stream:
        for chunk in stream:
            if piece := chunk.choices and chunk.choices[0].delta.content:
                text, first = text + piece, first or time.time()
            if until and time.time() >= until:
                break
    return text, first


def one_prompt(client, number):
    """The second topic's prompts and answers are twice as long."""
    tokens, began = (6 + number % 5) * (1 + (number >= 25)), time.time()
    _, first = ask(client, [{"role": "user", "content": PROMPTS[number]}], tokens)
    return {"kind": "prompt", "prompt": number, "tokens": tokens, "first_s": first - began}


def agent_loop(client, number):
    messages = [{"role": "user", "content": PROMPTS[number]}]
    for step in range(3):
        time.sleep(0.1 * bool(step))  # the tool
        text, _ = ask(client, messages, 3)
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    return {"kind": "agent"}


def long_answer(client, number, seconds):
    ask(client, [{"role": "user", "content": PROMPTS[number]}], 400, time.time() + seconds)
    return {"kind": "long"}


class Batch:
    def __init__(self, done):
        self.agents_s = {
            name: [t["took_s"] for t in done if (t["setting"], t["kind"]) == (name, "agent")]
            for name in SETTINGS
        }
        self.tls = ssl.create_default_context(cafile=rig.tls_files()[1])
        self.ports = {name: iter(ports) for name, ports in PORTS.items()}
        self.trials, self.connects = [], []

    def trial(self, setting, work, *arguments):
        import openai

        port = next(self.ports[setting])
        url = f"https://127.0.0.1:{port}"
        if setting == "link":
            local = CONNECT_PORTS[port - PORTS["link"][0]]
            self.connects.append(rig.start_connect(url, local))
            url = f"http://127.0.0.1:{local}"
        http = openai.DefaultHttpxClient(verify=self.tls, trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="A", http_client=http) as client:
            began = time.time()
            row = work(client, *arguments)
            row |= {"setting": setting, "port": port, "took_s": time.time() - began}
        self.trials.append(row)
        return row["took_s"]

    def pair(self, setting, number):
        """In random order, since the first links of a batch find the proxy idle."""
        agents_s = self.agents_s[setting]
        if is_long_first := bool(agents_s) and random.random() < 0.5:
            self.trial(setting, long_answer, number, random.choice(agents_s))
        agents_s.append(took_s := self.trial(setting, agent_loop, number))
        if not is_long_first:
            self.trial(setting, long_answer, number, took_s)

    def run(self, jobs, for_s):
        until = time.time() + for_s

        def job(setting, kind, number):
            if time.time() > until:
                return
            if kind == "prompt":
                self.trial(setting, one_prompt, number)
            else:
                self.pair(setting, number)

        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(job, *zip(*jobs, strict=True))) if jobs else None


def missing(trials, setting):
    """The jobs that remain, in random order, and no more than there are ports for."""
    prompts, pairs = WANTED[setting]
    done = Counter(t.get("prompt", t["kind"]) for t in trials if t["setting"] == setting)
    jobs = [(setting, "prompt", n) for n in range(50) for _ in range(prompts // 50 - done[n])]
    jobs += [(setting, "pair", random.randrange(50)) for _ in range(pairs - done["agent"])]
    random.shuffle(jobs)
    used = np.cumsum([1 + (job[1] == "pair") for job in jobs])
    return jobs[: np.searchsorted(used, len(PORTS[setting]))]


def recorded():
    files = sorted(rig.OUT.glob("trials-*.pickle"))
    return [trial for path in files for trial in pickle.loads(path.read_bytes())]


def record():
    from benchmarks.proxy.real_engines import llama_cpp
    from sidelight.proxy.launch import running

    batch, capture = Batch(done := recorded()), rig.OUT / "batch.pcap"
    links, others = missing(done, "link"), missing(done, "no proxy") + missing(done, "proxy")
    random.shuffle(others)
    with ExitStack() as stack:
        engine = stack.enter_context(llama_cpp(*ENGINE_FLAGS))
        proxy = stack.enter_context(running(engine))
        stack.enter_context(rig.nginx(engine, PORTS["no proxy"]))
        stack.enter_context(rig.nginx(proxy.url, range(PORTS["proxy"][0], ALL_PORTS.stop)))
        stack.enter_context(rig.capturing(capture, ALL_PORTS))
        batch.run(links, LINKS_FOR_S)
        batch.run(others, 2 * rates.LINGER_S - 5 if links else 140)  # while the links linger
        while proxy.metric("links"):
            time.sleep(1)
        for process in batch.connects:
            process.kill()
    packets = rig.packets_by_port(capture, ALL_PORTS)
    trials = [trial | {"packets": packets[trial["port"]]} for trial in batch.trials]
    (rig.OUT / f"trials-{int(time.time())}.pickle").write_bytes(pickle.dumps(trials))
    print(Counter((trial["setting"], trial["kind"]) for trial in done + trials))


def head(values, count):
    return np.pad(values[:count], (0, max(0, count - len(values))), constant_values=-1)


def spread(values):
    return np.percentile(values, [0, 10, 50, 90, 100]) if len(values) else np.full(5, -1)


def off_the_clock(times):
    """How far each packet is from the link's grid, since a leak could hide in microseconds."""
    tick_s = rates.TICK_MS / 1000
    phase = np.angle(np.exp(2j * np.pi * times / tick_s).mean()) / (2 * np.pi) * tick_s
    errors = (times - phase + tick_s / 2) % tick_s - tick_s / 2
    return errors - np.median(errors)


def features(packets):
    times, parts = packets[:, 0] - packets[0, 0], []
    for is_up in (0, 1):
        is_data = (packets[:, 1] == is_up) & (packets[:, 2] > 0)
        at, sizes = times[is_data], packets[is_data, 2]
        gaps, errors = np.diff(at), off_the_clock(at)
        empty = times[(packets[:, 1] == is_up) & ~is_data]
        parts += [[len(at), sizes.sum(), len(set(sizes)), at[-1], len(empty)]]
        parts += [head(sizes, 48), head(sizes[::-1], 8), head(gaps, 48), head(gaps[::-1], 8)]
        parts += [spread(sizes), spread(gaps), spread(errors)]
        parts += [
            np.histogram(at, 30, (0, 15), weights=sizes)[0],
            np.histogram(empty, 15, (0, 15))[0],
        ]
        for second in range(12):
            within = errors[(at >= second) & (at < second + 1)]
            parts += [[within.mean(), np.median(within), within.std()] if len(within) else [-1] * 3]
    return np.concatenate(parts)


def accuracy(views, labels, groups=None):
    """On held-out groups, with a 95% interval."""
    from scipy.stats import binomtest
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_predict

    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    folds = kind(4, shuffle=True, random_state=0).split(views, labels, groups)
    forest = RandomForestClassifier(200, random_state=0)
    right = int((cross_val_predict(forest, views, labels, cv=list(folds)) == labels).sum())
    low, high = binomtest(right, len(labels)).proportion_ci()
    return f"{right / len(labels):.1%} ({low:.1%} to {high:.1%}), n = {len(labels)}"


def score():
    warnings.simplefilter("ignore", UserWarning)  # of 50 classes among few samples
    trials = recorded()
    for setting in SETTINGS:
        single = [t for t in trials if t["setting"] == setting and t["kind"] == "prompt"]
        paired = [t for t in trials if t["setting"] == setting and t["kind"] != "prompt"]
        views = np.array([features(trial["packets"]) for trial in single])
        prompts = np.array([trial["prompt"] for trial in single])
        kinds = np.array([trial["kind"] for trial in paired])
        print(setting)
        print("  topic:", accuracy(views, prompts >= 25, prompts))
        print("  one prompt in 50:", accuracy(views, prompts))
        print("  agent loop:", accuracy(np.array([features(t["packets"]) for t in paired]), kinds))
        for kind in ("agent", "long"):
            print(f"  {kind}: {median(t['took_s'] for t in paired if t['kind'] == kind):.2f} s")
        first_s, took_s = (median(t[key] for t in single) for key in ("first_s", "took_s"))
        size = median(trial["packets"][:, 2].sum() for trial in single)
        lasts_s = median(np.ptp(trial["packets"][:, 0]) for trial in single)
        print(
            f"  first token {first_s:.2f} s, end {took_s:.2f} s; {size:,.0f} B in {lasts_s:.1f} s"
        )


if __name__ == "__main__":
    {"record": record, "score": score}[sys.argv[1]]()
