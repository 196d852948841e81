"""Text files in every encoding that people save them in."""

import ast
import random
import re
from pathlib import Path

import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.files import read_lines
from tests.support.texts import LEGACY_LISTS, PROMPTS, prompt_files


def read(data, encoding=None):
    Path("a.txt").write_bytes(data)
    return "\n".join(read_lines(Path("a.txt"), encoding))


def refused(texts, encoding):
    """Return those that need their encoding named. Each is read rightly, one way or the other."""
    found = []
    for text in texts:
        try:
            assert read(text.encode(encoding)) == text
        except InputError as error:
            assert "Save it as text in UTF-8" in str(error)
            assert read(text.encode(encoding), encoding) == text
            found.append(text)
    return found


@pytest.mark.parametrize("language", PROMPTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_a_warning(language, encoding, caplog):
    for text in (*prompt_files(language), *PROMPTS[language], ""):
        assert read(text.encode(encoding)) == text
    assert not caplog.text


@pytest.mark.parametrize("language", PROMPTS)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_in_either_order(language, encoding):
    for text in prompt_files(language):
        assert read(f"\ufeff{text}".encode(encoding)) == text
    # Without a byte order mark, a few letters are too little to tell by.
    assert all(len(text) < 10 for text in refused(prompt_files(language), encoding))


def test_no_utf8_passes_for_another_encoding(caplog):
    rng = random.Random(0)
    pieces = ["+", "AOk", "ABC", "-", "~{", "~}", "ab", " ", "\n", "é", "犬", "# coding: latin-1"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 9))) for _ in range(2000)]
    for text in ("1+AOk x", "a dog ~{red|blue~}", "a dog\n" * 100_000 + "a café", *texts):
        assert read(text.encode()) == text
    assert not caplog.text


@pytest.mark.parametrize("name", LEGACY_LISTS)
def test_a_code_page_is_guessed_and_a_warning_shows_the_result(name, caplog):
    text, encoding = LEGACY_LISTS[name], name.split()[1]
    assert read(text.encode(encoding), encoding) == text and not caplog.text
    assert read(text.encode(encoding)) == text
    (warning,) = caplog.messages
    guess, sample = re.search(r"read as (\S+), by a guess\. Is (.+) wrong", warning).groups()
    sample = ast.literal_eval(sample)
    assert text.encode(encoding).decode(guess) == text
    assert not sample.isascii() and sample in text.replace("\n", " ")


def test_few_western_files_are_misread_and_none_in_silence(caplog):
    misread = 0
    long = "a dog\n" * 100_000 + "a café in Paris\n"
    assert read(long.encode("cp1252")) == long and "café in Paris' wrong?" in caplog.text
    for text in prompt_files("Western"):
        caplog.clear()
        if (found := read(text.encode("cp1252"))) != text:
            misread += 1
            assert found.split()[0] in caplog.text and "by a guess" in caplog.text
    assert misread <= 3  # of 73, which are short and mix languages


def test_a_file_in_two_encodings_shows_its_damage(caplog):
    data = "prompt\né\n".encode() + "é\n".encode("cp1252")
    assert " ".join(read(data).split()) in caplog.text
    with pytest.raises(InputError, match="isn't valid utf-8 on line 3"):
        read(data, "utf-8")


def test_the_end_mark_of_dos_is_dropped():
    assert read(b"a dog\r\n\x1a") == "a dog\n"


@pytest.mark.parametrize("name", ["klingon", "hex", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match="Unknown encoding"):
        read(b"a dog", name)
