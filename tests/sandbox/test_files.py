import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import ToolError
from outrider.sandbox import SandboxError
from outrider.sandbox.files import clip, number_lines, replace_once, unpack_tree
from outrider.sandbox.guest.wire import pack, unpack


@given(st.lists(st.binary(), min_size=1))
def test_fields_survive_the_wire_and_a_cut_message_is_refused(fields):
    assert unpack(pack(fields)) == fields
    with pytest.raises(ValueError, match="cut short"):
        unpack(pack(fields)[:-1])


@given(st.integers(0, 400), st.integers(100, 200))
def test_clipping_keeps_both_ends_within_the_limit(size, most):
    text = "<" + "x" * size + ">"
    clipped = clip(text, most)
    assert (clipped[0], clipped[-1], len(clipped)) == ("<", ">", min(most, len(text)))


@given(st.lists(st.integers(1, 150), min_size=1, max_size=30), st.data())
def test_a_view_stays_within_its_limit_and_numbers_truly(widths, data):
    start = data.draw(st.integers(1, len(widths)))
    shown = number_lines("f", b"\n".join(b"x" * width for width in widths), start, None, 100)
    assert len(shown) <= 100
    assert shown.startswith(f"{start} x")
    assert f"{len(widths)} x" in shown or shown.endswith(f"to {len(widths)} not shown]")


def test_a_view_reads_files_as_people_save_them():
    assert number_lines("f", b"\xef\xbb\xbfa\r\n\r\nb\x0cc\xff", 1, 99, 100) == "1 a\n2 \n3 b\x0cc\ufffd"
    assert number_lines("f", b"", 1, None, 100) == ""
    for start, end in ((0, None), (3, None), (2, 1)):
        with pytest.raises(ToolError, match="f has 2"):
            number_lines("f", b"a\nb\n", start, end, 100)
    with pytest.raises(ToolError, match="not a text file"):
        number_lines("f", b"\0\1", 1, None, 100)


def test_an_edit_changes_nothing_else():
    assert replace_once("f", b"\xe9 a\r\nb\r\n", "a\nb", "c\nd") == b"\xe9 c\r\nd\r\n"
    for old, message in (("", "give the text"), ("b", "not in f"), ("aa", "more than once")):
        with pytest.raises(ToolError, match=message):
            replace_once("f", b"aaa", old, "new")


def test_a_tree_from_an_unsound_image_stays_in_its_folder(tmp_path):
    with pytest.raises(SandboxError, match="outside"):
        unpack_tree(pack([b"/../escaped", b"%d" % 0o100644, b"text"]), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
