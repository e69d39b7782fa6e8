"""A user's text file is read as it was written, or refused with the cause."""

import codecs

import pytest

from dopafed_common.data.text import read_text, read_text_and_encoding
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_toml

TABLE = "file,label\na.png,Ödem\nb.png,é €\n"


@pytest.mark.parametrize(
    ("mark", "codec", "name"),
    [
        (b"", "utf-8", "UTF-8"),
        (codecs.BOM_UTF8, "utf-8", "UTF-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "UTF-16"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "UTF-16"),
        (b"", "cp1252", "Windows-1252"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_each_encoding_gives_the_same_text(tmp_path, mark, codec, name, line_end):
    (tmp_path / "a").write_bytes(mark + TABLE.replace("\n", line_end).encode(codec))
    assert read_text_and_encoding(tmp_path / "a", 100) == (TABLE, name)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig"])
def test_an_empty_file_is_empty_text(tmp_path, codec):
    (tmp_path / "a").write_bytes("".encode(codec))
    assert read_text(tmp_path / "a") == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode() + "c.png,Ödem".encode("cp1252"), "UTF-8 in part, but line 4 is not"),
        (codecs.BOM_UTF8 + TABLE.encode("cp1252"), "UTF-8 in part, but line 2 is not"),
        (codecs.BOM_UTF8 + "Ödem".encode("cp1252"), "UTF-8 in part, but line 1 is not"),
        (TABLE.encode("utf-16")[:-1], "not text in a known encoding"),
        (TABLE.encode("utf-16-le"), "not text in a known encoding"),
        ("file,label\na.png,肺炎、正常\n".encode("shift_jis"), "not text in a known encoding"),
        (codecs.BOM_UTF16_LE, "empty or damaged"),
        ("肺炎".encode("utf-16") + b"a", "empty or damaged"),
        (bytes(range(256)), "not text in a known encoding"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, caplog, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_text(tmp_path / "a")
    assert not caplog.records


def test_a_toml_file_may_have_dots_up_to_the_limit(tmp_path):
    (tmp_path / "a").write_text(f"edges = {[0.5] * 4096}")
    assert len(read_toml(tmp_path / "a")["edges"]) == 4096
    (tmp_path / "a").write_text(f"edges = {[0.5] * 4097}")
    with pytest.raises(UserError, match="limit of 4,096 dots"):
        read_toml(tmp_path / "a")
