from hypothesis import example, given
from hypothesis import strategies as st

from sidelight.files.disk import read_text


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=8))
@example("“")
@example("型你語р")
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, word):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    path.write_text(text := f"class,ms\n{word},1\nmiss,2\n", encoding="utf-8")
    assert read_text(path) == text
