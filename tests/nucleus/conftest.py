import json
import multiprocessing
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Save a small random GPT-2 with a context of 64 and a tokenizer of one token a word."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    def make(name, vocabulary=500, spread=0.5, seed=0):
        folder = tmp_path_factory.mktemp("model") / name
        torch.manual_seed(seed)
        shape = {"n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(vocab_size=vocabulary, initializer_range=spread, **shape)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(500)}, unk_token="w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return str(folder)

    return make


@pytest.fixture(scope="session")
def tiny_model(make_model):
    return make_model("tiny")


def _on_one_thread(function, *arguments):
    import torch

    torch.set_num_threads(1)  # the parent's pool of threads does not survive a fork
    function(*arguments)


@pytest.fixture
def in_child():
    """Start a function in a process. A fork has torch and transformers loaded already."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    children = []

    def start(function, *arguments):
        children.append(context.Process(target=_on_one_thread, args=(function, *arguments)))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def fingerprint(monkeypatch, cli, tmp_path):
    """Run `sidelight fingerprint` in this process, which has torch loaded, from `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # `index` would set it for later tests

    def run(*arguments):
        done = cli("fingerprint", *arguments)
        return done.code, done.stdout, done.stderr

    def text(*arguments):
        code, out, err = run(*arguments)
        assert code == 0, err
        return out

    def error(*arguments):
        code, out, err = run(*arguments)
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert "SIDELIGHT_DEBUG" not in err
        return err

    return SimpleNamespace(
        text=text, error=error, json=lambda *a: json.loads(text(*a, "--format", "json"))
    )
