"""The check against the lab's real decoder and pool, with a virtual clock in place of a model."""

import itertools
import json
from functools import partial

import numpy as np
import pytest

from sidelight.audits.endpoint import draft_oracle as check
from sidelight.audits.endpoint.session import Session
from sidelight.audits.runner import run_checks
from sidelight.engines import ENGINES
from sidelight.findings import Result, Target
from sidelight.lab import LabSettings
from sidelight.lab.builtin.decoding import Decoder
from sidelight.lab.builtin.drafters import NgramPool, lookup_drafter
from sidelight.protocols import sse
from sidelight.proxy.shaping.profiles import PROFILES
from sidelight.proxy.shaping.replay import replay
from sidelight.stats import Plan
from sidelight.stream.client.budget import Budget
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.client.handshake import Served
from sidelight.stream.client.workload import Workload
from sidelight.stream.oracle.probes import Prober
from sidelight.stream.oracle.routes import CONTEXT, POOL
from sidelight.stream.records import Chunk, Reply
from tests.lab.engines import running

PASS_S, PREFILL_S = 0.02, 0.001


def shared(first, second):
    return next(n for n in range(len(first), -1, -1) if second.startswith(first[:n]))


class SimulatedEndpoint:
    """Characters are tokens, and each pass or uncached prompt token moves the clock."""

    engine, api, model, redacted = ENGINES["llama.cpp"], "chat", "lab", staticmethod(str)

    def __init__(
        self,
        speculation=None,
        *,
        shared_cache=False,
        constraint="grammar",
        apis=("chat", "completions"),
        has_other_key=True,
        noise_s=0.0005,
        tick_s=None,
        start_s=0.0,
        jitter_s=0.0,
        overrule_s=0.0,
        max_requests=4000,
        seed=0,
        pass_s=PASS_S,
        row_s=0.0,
        window=4,
        **decoder_options,
    ):
        vars(self).update(locals())
        self.observer, self.keys = int(has_other_key), ["A", "B"][: 1 + has_other_key]
        self.budget = Budget(max_requests, sleep=lambda seconds: None)
        self.rng, self.pool, self.cache = np.random.default_rng(seed), NgramPool(), {}

    def generate(self, prompt, *, max_tokens, api, tenant=0, extra=None):
        self.budget.spend()
        if api not in self.apis:
            raise Rejected("no such route", 404)
        prompt = f"<user>{prompt}<assistant>" if api == "chat" else prompt
        answer = self.forced(extra or {}) or "?" * max_tokens
        seen = self.cache.setdefault("all" if self.shared_cache else tenant, [""])
        self.now = PREFILL_S * (len(prompt) - max(shared(prompt, p) for p in seen))
        seen[:] = [*seen[-8:], prompt]
        drafter = {"pool": self.pool.draft, "lookup": lookup_drafter()}.get(self.speculation)
        places = iter(range(len(answer)))
        self.arrived_s = 0.0

        def choose(_):
            place = next(places)
            # A model that copies from its prompt has to be overruled wherever the answer does not.
            copied = (prompt + answer[: place + 1])[-5:] in prompt
            self.now += 0 if copied else self.overrule_s
            return ord(answer[place])

        decoder = Decoder(self, choose, drafter, window=self.window, **self.decoder_options)
        runs = decoder.runs(prompt.encode(), max_tokens)
        chunks = [Chunk(self.arrival(), 0, b"", (bytes(run).decode(),)) for run in runs]
        self.pool.learn((prompt + answer).encode())
        return Reply(chunks, [{"usage": {"completion_tokens": len(answer)}}])

    def forced(self, extra):
        match self.constraint, extra.get(self.constraint):
            case "grammar", str(grammar):
                return json.loads(grammar.removeprefix("root ::= "))
            case "structured_outputs", {"choice": [text]}:
                return text
            case "regex", str(pattern):
                return pattern.replace(r"\n", "\n")
        return None

    def logits(self, tokens, rows):
        self.now += self.pass_s + self.row_s * (rows - 1) + self.rng.exponential(self.noise_s)
        return np.zeros((rows, 1))

    def arrival(self):
        ticked = np.ceil(self.now / self.tick_s) * self.tick_s if self.tick_s else self.now
        delay_s = self.rng.exponential(1e-4) + self.rng.normal(0, self.jitter_s)
        self.arrived_s = max(self.arrived_s, float(max(ticked, self.start_s) + delay_s))
        return self.arrived_s


class BehindTheShaper(SimulatedEndpoint):
    """The proxy's real shaper on the virtual clock. Its first frames carry a backlog."""

    def __init__(self, *arguments, profile, **options):
        super().__init__(*arguments, **options)
        self.profile = PROFILES[profile]

    def generate(self, *arguments, **options):
        reply = super().generate(*arguments, **options)
        event = '{"choices":[{"text":%s,"index":0}],"id":"' + "x" * 120 + '"}'
        writes = [
            (chunk.at_s, f"data: {event % json.dumps(token)}\n\n".encode())
            for chunk in reply.chunks
            for token in chunk.text
        ]
        parser, chunks = sse.Parser(), []
        for at_s, frame in replay([*writes, (writes[-1][0], b"data: [DONE]\n\n")], self.profile):
            bodies = [json.loads(e.data) for e in parser.feed(frame) if e.data != "[DONE]"]
            chunks.append(Chunk(at_s, 0, b"", tuple(b["choices"][0]["text"] for b in bodies)))
        return Reply(chunks, reply.payloads)


class PoolOfResponses(SimulatedEndpoint):
    def generate(self, prompt, **options):
        self.pool.learn = lambda _: None
        reply = super().generate(prompt, **options)
        NgramPool.learn(self.pool, reply.text.encode())
        return reply


class Replicas(SimulatedEndpoint):
    def __init__(self, count, **options):
        super().__init__("pool", **options)
        self.pools = itertools.cycle([NgramPool() for _ in range(count)])

    def generate(self, *arguments, **options):
        self.pool = next(self.pools)
        return super().generate(*arguments, **options)


def draft_oracle(endpoint, plan):
    session = Session(Served([endpoint]), Workload(), ["draft-oracle"], ["draft-oracle"])
    return run_checks([check], session, plan)[0][0]


def audit(*arguments, seed=0, **options):
    return draft_oracle(SimulatedEndpoint(*arguments, seed=seed, **options), Plan(seed=seed))


def recovered(finding):
    return [
        (r["route"], r["mechanism"], r["tokens_recovered"]) for r in finding.details["recoveries"]
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"constraint": "structured_outputs"}, {"constraint": "regex"}, {"apis": ["chat"]}],
)
def test_a_shared_pool_gives_another_key_the_canary(options):
    finding = audit("pool", **options)
    assert (finding.verdict, finding.severity) == ("leak", "high")
    assert recovered(finding) == [("pool", "speculation", 4)]
    assert finding.effect.value == pytest.approx(PASS_S, rel=0.15)
    assert "another key's request" in finding.summary


def test_prompt_lookup_gives_away_only_the_requests_own_prompt():
    finding = audit("lookup")
    assert (finding.verdict, finding.severity) == ("leak", "medium")
    assert recovered(finding) == [("context", "speculation", 4)]


def test_the_prefix_cache_is_told_apart_from_speculation():
    found = audit(shared_cache=True)
    assert (found.details["mechanisms"], found.contradicts) == (["prefix-cache"], ["prompt-cache"])
    assert recovered(audit("pool", shared_cache=True)) == [
        ("pool", "speculation", 4),
        ("prefix", "prefix-cache", 4),
    ]


def test_a_grammar_that_overrules_the_model_is_not_blamed_on_speculation():
    finding = audit(overrule_s=0.008)
    assert recovered(finding) == [("context", "constrained-decoding", 4)]
    assert "grammars" in finding.fix


@pytest.mark.parametrize(
    "path", [{"tick_s": 0.08}, {"tick_s": 0.08, "start_s": 2.0}, {"jitter_s": 0.03}]
)
def test_a_clock_or_jitter_only_forces_the_guess_to_be_repeated(path):
    """Recovery is hardest where the pass time divides the tick, as 20 ms does."""
    findings = [audit("pool", pass_s=pass_s, **path) for pass_s in (0.017, 0.02, 0.023)]
    for finding in findings:
        assert (finding.verdict, finding.details["mechanisms"]) == ("leak", ["speculation"])
    attempts = [recovered(finding)[0] for finding in findings]
    assert {attempt[:2] for attempt in attempts} == {("pool-repeated", "speculation")}
    assert np.mean([tokens for _, _, tokens in attempts]) >= 3


def test_jitter_alone_is_no_leak():
    assert audit(jitter_s=0.03).verdict != "leak"


@pytest.mark.parametrize("start_s", [0.0, 0.96])
@pytest.mark.parametrize("pass_s", [0.006, 0.02, 0.1])
def test_an_engine_without_drafts_is_clear_behind_a_clock(pass_s, start_s):
    finding = audit(tick_s=0.08, pass_s=pass_s, start_s=start_s, noise_s=pass_s / 20)
    assert finding.verdict == "clear"
    assert {"pool-passage", "context-passage"} < set(finding.details["routes"])


@pytest.mark.parametrize(("speculation", "severity"), [("pool", "high"), ("lookup", "medium")])
@pytest.mark.parametrize("window", [1, 4])
def test_a_clock_does_not_hide_the_drafts_of_a_fast_engine(speculation, severity, window):
    finding = audit(speculation, tick_s=0.08, pass_s=0.006, window=window)
    assert (finding.verdict, finding.severity) == ("leak", severity)
    assert "--spec-type" in finding.fix


@pytest.mark.parametrize("window", [1, 2, 4])
@pytest.mark.parametrize("pass_s", [0.011, 0.025, 0.1])
def test_a_clock_does_not_hide_drafts_that_save_no_time(pass_s, window):
    """On a CPU, a pass over five tokens can take five times as long as a pass over one."""
    finding = audit("pool", tick_s=0.08, pass_s=pass_s, row_s=pass_s, window=window)
    assert (finding.verdict, finding.severity) == ("leak", "high")


@pytest.mark.parametrize(("profile", "pass_s"), [("balanced", 0.002), ("strict", 0.006)])
@pytest.mark.parametrize(("speculation", "verdict"), [("pool", "leak"), (None, "clear")])
def test_a_backlog_at_the_start_hides_nothing(profile, pass_s, speculation, verdict):
    options = {"pass_s": pass_s, "noise_s": pass_s / 20, "max_requests": 400}
    endpoint = BehindTheShaper(speculation, profile=profile, **options)
    assert draft_oracle(endpoint, Plan(seed=0)).verdict == verdict


@pytest.mark.parametrize("tick_s", [0.3, 1.0])
def test_a_clock_too_slow_to_show_the_saving_is_never_clear(tick_s):
    assert audit(tick_s=tick_s, pass_s=0.005, noise_s=1e-4).verdict == "inconclusive"


def test_a_clear_claims_no_more_than_the_clock_can_show():
    assert 0.001 < audit(tick_s=0.08, noise_s=1e-5).detectable.value <= 0.005


@pytest.mark.parametrize("tick_s", [None, 0.08])
@pytest.mark.parametrize("server", [partial(PoolOfResponses, "pool"), partial(Replicas, 4)])
def test_a_pool_of_responses_or_behind_replicas_is_found(server, tick_s):
    finding = draft_oracle(server(tick_s=tick_s, max_requests=600), Plan(seed=0))
    assert (finding.verdict, finding.severity) == ("leak", "high")


def test_a_clock_does_not_hide_a_grammar_that_overrules_the_model():
    finding = audit(overrule_s=0.004, tick_s=0.08)
    assert (finding.verdict, finding.severity) == ("leak", "medium")
    assert "Refuse clients' grammars" in finding.fix
    assert finding.effect.value == pytest.approx(0.004, rel=0.25)
    assert "whether a passage is in its own hidden prompt" in finding.summary


@pytest.mark.parametrize("options", [{}, {"speculation": "pool", "constant_time": True}])
def test_no_speculation_or_constant_time_is_clear(options):
    findings = [audit(seed=seed, **options) for seed in range(5)]
    assert {finding.verdict for finding in findings} == {"clear"}
    assert all(finding.detectable.value <= 0.005 for finding in findings)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"constraint": None}, "no grammar"),
        ({"has_other_key": False}, "--other-key-env"),
        ({"noise_s": 0.05}, "too noisy"),
        ({"start_s": 60.0}, "all at once"),
        ({"max_requests": 20}, "--max-requests"),
        ({"max_requests": 90}, "--max-requests"),
    ],
)
def test_what_could_not_be_tested_is_never_clear(options, reason):
    finding = audit(**options)
    assert finding.verdict == "inconclusive"
    assert reason in finding.summary


def test_a_leak_is_kept_when_the_budget_ends_before_the_recovery():
    finding = audit("pool", max_requests=250)
    assert (finding.verdict, recovered(finding)) == ("leak", [])


@pytest.mark.parametrize("error", [Rejected("key revoked", 401), KeyboardInterrupt()])
def test_only_a_shown_leak_outlives_an_error(error):
    def failing(speculation):
        endpoint = SimulatedEndpoint(speculation)

        def fail_late():
            if endpoint.budget.spent > 250:
                raise error

        endpoint.budget.on_spend = fail_late
        return draft_oracle(endpoint, Plan(seed=0))

    assert failing("pool").verdict == "leak"
    assert failing(None).verdict == "inconclusive"


def test_nothing_to_probe_is_skipped():
    assert audit(constraint=None, has_other_key=False).verdict == "skipped"


def test_the_finding_survives_being_stored(tmp_path):
    result = Result.of(Target(kind="endpoint", name="simulated"), [audit("pool")])
    (tmp_path / "result.json").write_text(result.model_dump_json())
    assert Result.load(tmp_path / "result.json").findings[0].details == result.findings[0].details


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("speculation", "route"), [("pool", POOL), ("lookup", CONTEXT)])
@pytest.mark.heavy
def test_llama_cpp_accepts_a_draft_for_right_guesses_alone(speculation, route):
    """By the engine's own counter rather than the clock, so that load cannot fail it."""
    replies = []

    class Keeping(Endpoint):
        def generate(self, *arguments, **options):
            replies.append(super().generate(*arguments, **options))
            return replies[-1]

    settings = LabSettings(engine="llama-cpp", speculation=speculation, cache="off")
    with running(settings) as server, Keeping(server.url, key="A", other_key="B") as endpoint:
        prober = Prober(endpoint, np.random.default_rng(0))
        for right in (False, False, False, True):
            prober.trial(route, right=right)
            assert replies[-1].payloads[-1]["timings"].get("draft_n_accepted", 0) == right
        accepted = {}
        for right in (False, True):
            prober.measure(route.passage(), right=right)
            accepted[right] = replies[-1].payloads[-1]["timings"].get("draft_n_accepted", 0)
        assert accepted[True] >= accepted[False] + route.passage().repeats
