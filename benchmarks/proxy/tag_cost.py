"""What a tenant's tag costs in tokens and in the quality of answers.

    python -m benchmarks.proxy.tag_cost

llama.cpp answers questions of known answer at temperature 0: untagged, and tagged as the proxy
would, by a new tenant each time. A prompt with one more space shows what any change does.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
from scipy import stats

from benchmarks.proxy.real_engines import llama_cpp
from sidelight.protocols import APIS
from sidelight.proxy.policy.prefix import tag_prompt
from sidelight.proxy.policy.tenants import stranger

CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Peru:Lima Cuba:Havana
Kenya:Nairobi Norway:Oslo Greece:Athens Ireland:Dublin Canada:Ottawa Chile:Santiago Nepal:Kathmandu
Austria:Vienna Finland:Helsinki Germany:Berlin Russia:Moscow China:Beijing Portugal:Lisbon
Sweden:Stockholm Poland:Warsaw Hungary:Budapest Thailand:Bangkok Turkey:Ankara"""
OPPOSITES = """hot:cold big:small fast:slow up:down day:night wet:dry happy:sad old:young rich:poor
high:low open:clos hard:soft light:dark early:late long:short strong:weak full:empty true:false
left:right good:bad black:white clean:dirt loud:quiet thick:thin deep:shallow"""
QUESTIONS = [
    *((f"What is the capital of {a}?", b) for a, b in (p.split(":") for p in CAPITALS.split())),
    *((f"What is the opposite of {a}?", b) for a, b in (p.split(":") for p in OPPOSITES.split())),
    *((f"What is {a} + {b}?", str(a + b)) for a in range(2, 7) for b in range(3, 8)),
    *(
        (f"Ann is {n} and lives in {pair.split(':')[1]}. How old is Ann?", str(n))
        for n, pair in enumerate(CAPITALS.split(), 20)
    ),
]


def ask(client, change, question):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 20}
    if change:
        tag_prompt(body, APIS["chat"], change())
    answer = client.post("/v1/chat/completions", json=body).json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


if __name__ == "__main__":
    changes = {
        "untagged": None,
        "a space": lambda: " ",
        "tag": lambda: stranger(os.urandom(9), "").tag,
    }
    with (
        llama_cpp("-np", "16", "-kvu") as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        before = None
        for name, change in changes.items():
            answers = pool.map(partial(ask, client, change), [q for q, _ in QUESTIONS])
            texts, tokens = zip(*answers, strict=True)
            right = [
                b.lower() in text.lower() for text, (_, b) in zip(texts, QUESTIONS, strict=True)
            ]
            before = before or (texts, sum(tokens), right)
            lost, won = (
                sum(a != b == won for a, b in zip(before[2], right, strict=True)) for won in (0, 1)
            )
            print(
                f"{name}: {sum(right)} of {len(right)} right ({lost} lost, {won} won, "
                f"p = {stats.binomtest(won, lost + won).pvalue if lost + won else 1:.2f}); "
                f"{sum(map(str.__eq__, texts, before[0]))} word for word the same; "
                f"{(sum(tokens) - before[1]) / len(tokens):+.1f} prompt tokens",
                flush=True,
            )
