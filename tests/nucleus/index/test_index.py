import csv
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from sidelight.cli import main
from sidelight.errors import SidelightError
from sidelight.nucleus.index.corpus import corpus_files, read_documents
from sidelight.nucleus.index.indexer import build
from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.scorer import Scorer
from sidelight.nucleus.match.search import within
from tests.nucleus.synthetic import contents, index_of, words

POSTS = ['one, "two"\nthree', "", "café \u2028 four"]


def texts(path, column="text"):
    return [(d.label.record, d.text) for d in read_documents([str(path)], column)]


def write_corpus(folder, documents=6, tokens=1500):
    folder.mkdir()
    for n in range(documents):
        (folder / f"{n}.txt").write_text(words(tokens, n))
    return corpus_files([str(folder)], leave_out=Path("none"))


def test_json_lines_give_a_document_a_line(tmp_path):
    lines = [json.dumps({"id": 1, "Body": post}, ensure_ascii=False) for post in [*POSTS, None]]
    (tmp_path / "a.jsonl").write_text("\r\n".join(lines) + "\n\n", encoding="utf-8-sig")
    assert texts(tmp_path / "a.jsonl", "body") == [(1, POSTS[0]), (3, POSTS[2])]


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-16")])
def test_csv_gives_a_document_a_row(tmp_path, separator, encoding):
    with (tmp_path / "a.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows([("id", "Text"), *enumerate(POSTS)])
    assert [text for _, text in texts(tmp_path / "a.csv")] == [POSTS[0], POSTS[2]]


def test_parquet_gives_a_document_a_row(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"id": [1, 2, 3], "text": POSTS})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == [(1, POSTS[0]), (3, POSTS[2])]
    with pytest.raises(SidelightError, match="is a int, not text"):
        texts(tmp_path / "a.parquet", "id")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "no text to index"),
        ("a.jsonl", '{"body": "x"}', 'no "text" among body'),
        ("a.jsonl", "\n{", "line 2: not JSON"),
        ("a.csv", "id,body\n1,x", "--column"),
        ("a.parquet", "not parquet", "arquet"),
    ],
)
def test_a_bad_corpus_is_one_line_and_leaves_no_index(fingerprint, name, content, message):
    Path(name).write_text(content)
    assert message in fingerprint.error("index", name, "--out", "index")
    assert not Path("index").exists()


def test_a_folder_of_other_files_is_not_taken_for_an_index(fingerprint):
    write_corpus(Path("corpus"), 1)
    assert "is not an index" in fingerprint.error("index", "corpus", "--out", "corpus")
    assert "no such file" in fingerprint.error("index", "absent", "--out", "index")


def test_an_index_holds_the_sizes_in_two_bytes_each_and_no_text(fingerprint, tiny_model):
    write_corpus(Path("corpus"))
    Path("corpus/picture.png").write_bytes(b"\x89PNG\0")
    made = fingerprint.json("index", "./corpus", "corpus/0.txt", "--out=ix", "--model", tiny_model)
    held = contents(Index.open(Path("ix")))
    assert list(held) == [(f"./corpus/{n}.txt", None) for n in range(6)]
    alone = fingerprint.json("sizes", "corpus/3.txt", "--model", tiny_model)
    assert held["./corpus/3.txt", None] == pytest.approx(alone["sizes"], abs=1)
    stored = b"".join(path.read_bytes() for path in Path("ix").iterdir())
    assert len(stored) < 2.1 * made["tokens"]
    assert words(3).encode() not in stored


def test_sizes_past_65536_are_kept_and_matched(fingerprint, make_model):
    model = make_model("wide", vocabulary=150_000, spread=0.2)
    Path("a.txt").write_text(words(120))
    made = fingerprint.json("index", "a.txt", "--out", "ix", "--model", model)
    fingerprint.text("sizes", "a.txt", "--model", model, "--out", "trace.json")
    sizes = json.loads(Path("trace.json").read_text())["sizes"]
    assert min(sizes) > 65_536
    assert contents(Index.open(Path("ix"))) == {("a.txt", None): sizes}
    assert made["bytes"] < 2.25 * 120 + 100
    [found] = within(Index.open(Path("ix")).shards, np.array(sizes[7:]), 1)
    assert found.position == 7


def test_running_again_adds_what_is_new_and_replaces_what_changed(fingerprint, tiny_model):
    write_corpus(Path("corpus"), 3, 100)
    fingerprint.json("index", "corpus", "--out", "ix", "--model", tiny_model, "--top-p", 0.7)
    before = contents(Index.open(Path("ix")))
    Path("corpus/1.txt").write_text(words(70, 9))
    Path("corpus/new.jsonl").write_text(json.dumps({"text": words(30)}))
    again = fingerprint.json("index", "corpus", "--out", "ix")
    assert [again[key] for key in ("added", "replaced", "unchanged", "top_p")] == [1, 1, 2, 0.7]
    after = contents(Index.open(Path("ix")))
    assert after["corpus/0.txt", None] == before["corpus/0.txt", None]
    assert (len(after["corpus/1.txt", None]), len(after["corpus/new.jsonl", 1])) == (70, 30)
    assert (again["tokens"], len(list(Path("ix").glob("shard-*")))) == (300, 2)
    assert fingerprint.json("index", Path("corpus").absolute(), "--out", "ix")["unchanged"] == 4


def test_an_index_takes_sizes_from_one_source_only(fingerprint, tiny_model, make_model):
    Path("a.txt").write_text(words(50))
    command = ("index", "a.txt", "--out", "ix")
    fingerprint.json(*command, "--model", tiny_model)
    assert "p = 0.5, not 0.9" in fingerprint.error(*command, "--top-p", 0.5)
    assert "window of 32" in fingerprint.error(*command, "--window", 32)
    assert "another revision" in fingerprint.error(*command, "--model", make_model("tiny", seed=1))


def test_two_runs_cannot_write_at_once(tmp_path, tiny_model):
    files, scorer = write_corpus(tmp_path / "corpus", 1, 50), Scorer.load(tiny_model, 0.9)

    def starts_another(function, jobs):
        return build(tmp_path / "ix", read_documents(files, "text"), scorer)

    with pytest.raises(SidelightError, match="another run"):
        build(tmp_path / "ix", read_documents(files, "text"), scorer, starts_another)


def build_until_killed(folder, files, model, fatal_batch):
    count = itertools.count(1)

    def run(function, jobs):
        for job in jobs:
            if next(count) == fatal_batch:
                os.kill(os.getpid(), signal.SIGKILL)
            yield function(job)

    with patch("sidelight.nucleus.index.indexer.SHARD_TOKENS", 3000):
        build(folder, read_documents(files, "text"), Scorer.load(model, 0.9), run)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_resumes_without_scoring_anything_twice(tmp_path, tiny_model, in_child):
    files, scorer = write_corpus(tmp_path / "corpus"), Scorer.load(tiny_model, 0.9)

    def counted_build(folder):
        scored = []

        def run(function, jobs):
            scored.extend(jobs)
            return map(function, jobs)

        with patch("sidelight.nucleus.index.indexer.SHARD_TOKENS", 3000):
            return build(folder, read_documents(files, "text"), scorer, run)[0], len(scored)

    whole, batches = counted_build(tmp_path / "whole")
    fatal = batches // 2 + 1
    killed = in_child(build_until_killed, tmp_path / "killed", files, tiny_model, fatal)
    killed.join(300)
    assert killed.exitcode == -signal.SIGKILL
    partial = Index.open(tmp_path / "killed")
    assert (partial.tokens, partial.manifest.finished) == (3000, False)

    resumed, rest = counted_build(tmp_path / "killed")
    assert rest == batches - (fatal - 1)
    assert resumed.manifest == whole.manifest
    assert not list(resumed.folder.glob("unfinished*"))


def run_command(*arguments):
    sys.argv = ["sidelight", *arguments]
    sys.stderr = Path("stderr").open("w")  # noqa: SIM115 (for as long as the process lives)
    main()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_a_terminated_run_leaves_whole_files_and_says_it_is_unfinished(
    fingerprint, tiny_model, in_child
):
    write_corpus(Path("corpus"), 1, 200_000)
    command = ["fingerprint", "index", "corpus", "--out", "ix", "--model", tiny_model]
    run = in_child(run_command, *command)
    while run.is_alive() and not list(Path().glob("ix/unfinished*")):
        time.sleep(0.01)
    run.terminate()
    run.join(300)
    assert "Traceback" not in Path("stderr").read_text()
    assert run.exitcode == 130
    assert not list(Path("ix").glob("*.part"))
    Path("trace.json").write_text("[1, 2]")
    assert "again to resume" in fingerprint.error("match", "ix", "trace.json")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
@pytest.mark.parametrize(
    ("name", "command", "limit"),
    [
        ("big.txt", ("sizes", "big.txt"), "16 MiB"),
        ("big.jsonl", ("index", "big.jsonl", "--out", "new"), "512 MiB"),
        ("big.json", ("match", "ix", "big.json"), "64 MiB"),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(sidelight, tmp_path, name, command, limit):
    import resource

    index_of(tmp_path / "ix", {"a": [1, 2, 3]})
    with (tmp_path / name).open("wb") as file:
        file.truncate(8 << 30)
    done = sidelight(
        "fingerprint",
        *command,
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )
    assert (done.returncode, limit in done.stderr) == (2, True), done.stderr
