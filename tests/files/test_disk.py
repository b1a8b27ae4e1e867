import gzip

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sidelight.errors import SidelightError
from sidelight.files.disk import read_text
from sidelight.stream.capture.reader import read_captures


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=8))
@example("“")
@example("型你語р")
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, word):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    path.write_text(text := f"class,ms\n{word},1\nmiss,2\n", encoding="utf-8")
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\r\0")))
def test_a_byte_order_mark_names_the_encoding(tmp_path_factory, encoding, text):
    path = tmp_path_factory.getbasetemp() / "marked.txt"
    path.write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(path) == text


def test_windows_1252_is_read_and_other_bytes_are_refused(tmp_path):
    path = tmp_path / "text.csv"
    path.write_bytes("café,5 µs,“€”\r\n".encode("cp1252"))
    assert read_text(path) == "café,5 µs,“€”\n"
    path.write_bytes(b"\x81\x8d")
    with pytest.raises(SidelightError, match="not a text file"):
        read_text(path)


def gzipped_labels(folder, encoding, padding=""):
    rows = [f'{{"class": "{name}", "sizes": [9, 9], "gaps": [0, 1]}}\n' for name in ("thé", "thè")]
    (folder / "a.gz").write_bytes(gzip.compress(padding.join(rows).encode(encoding), 1))
    return [trace.label for trace in read_captures([folder / "a.gz"]).traces]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_gzipped_capture_keeps_its_labels_apart(tmp_path, encoding):
    assert gzipped_labels(tmp_path, encoding) == ["thé", "thè"]


def test_a_capture_too_large_to_hold_must_be_utf_8(tmp_path):
    padding = (" " * 2**20 + "\n") * 17
    assert gzipped_labels(tmp_path, "utf-8", padding) == ["thé", "thè"]
    with pytest.raises(SidelightError, match="save JSON lines as UTF-8"):
        gzipped_labels(tmp_path, "cp1252", padding)
