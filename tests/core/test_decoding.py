from pathlib import Path

import pytest

from pipeline import InputError
from pipeline.core.decoding import decoded
from tests.data.test_text import read, written

POLISH = ["Obsługa była niemiła, a zupa zimna.", "Książka wciąga, choć koniec zawodzi.", "Uda się."]
RUSSIAN = ["Это был отличный фильм.", "Больше никогда сюда не вернусь.", "хорошо"]
FRENCH = ["C'était un très bon film, à voir.", "L'hôtel est au cœur du village.", "très bien"]
GERMAN = ["Ein großartiger Film, sehr schön.", "Das Gemüse war kalt und zäh.", "süß"]
LEGACY = [
    (POLISH, "cp1250"),
    (POLISH, "iso8859_2"),
    (RUSSIAN, "cp1251"),
    (RUSSIAN, "koi8_r"),
    (FRENCH, "cp1252"),
    (GERMAN, "cp1252"),
]


def text_of(content):
    return decoded(content, Path("x"), "Set it.")


@pytest.mark.parametrize(("texts", "encoding"), LEGACY)
def test_text_is_read_rightly_or_asks_for_its_encoding(texts, encoding, tmp_path):
    for text in [*texts, "\n".join(texts * 20)]:
        path = written(tmp_path, text.encode(encoding), "x.txt")
        try:
            found = read(path)[0]
        except InputError as error:
            assert "data.encoding" in str(error)
            found = read(path, encoding=encoding)[0]
        assert found == text.splitlines()


@pytest.mark.parametrize(("texts", "encoding"), LEGACY[1:])
def test_long_text_that_fits_one_encoding_is_read(texts, encoding):
    text = "\n".join(texts * 20)

    assert text_of(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [*POLISH, "é", "Ã©", "§¤¦±¬®¶" * 300, "🙂\x07" * 9000, "# coding: cp1251\nщи", "+/v8 a"],
)
def test_valid_utf8_is_read_as_that_however_odd(text):
    assert text_of(text.encode()) == text


def test_one_stray_byte_does_not_garble_the_rest():
    with pytest.raises(InputError, match="not UTF-8"):
        text_of("\n".join(GERMAN * 20).encode() + b"caf\xe9")
