import pytest

from fabriclab import ConfigError
from fabriclab.orchestrator.files.text import read_text, read_verbatim

LIMIT = 2**24
# Short or full of symbols, which is what a guess at the language gets wrong.
TEXTS = ["", "µ", "é\n", "delay: 5µs\n", "# €\nprofile: plain\n", "a: “b”\n", "™", "# coding: cp1252\né\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_and_long_files_are_read_in_each_encoding(tmp_path, encoding):
    path = tmp_path / "file"
    for text in (*TEXTS, "0,1,5,é\n" * 400, "0,1,5,0\n" * 900 + "0,1,5,1µs\n" + "0,1,5,0\n" * 300):
        path.write_bytes(text.encode(encoding))
        assert read_verbatim(path, LIMIT) == text


@pytest.mark.parametrize("saved", ["a: 1".encode("utf-16-le"), "a: 1".encode("utf-32"), b"\x89PNG\x81\x8d"])
def test_anything_else_is_refused_with_the_encodings_that_are_read(tmp_path, saved):
    (tmp_path / "file").write_bytes(saved)
    with pytest.raises(ConfigError, match="UTF-8, Windows-1252, or UTF-16 with a byte order mark"):
        read_text(tmp_path / "file", LIMIT)


def test_only_tables_lose_their_special_spaces(tmp_path):
    (tmp_path / "file").write_bytes("4\u00a0KiB\u200b\r\nb\rc\x1a".encode())
    assert read_text(tmp_path / "file", LIMIT) == "4 KiB\nb\nc"
    assert read_verbatim(tmp_path / "file", LIMIT) == "4\u00a0KiB\u200b\nb\nc"
