"""Text files in every encoding that people save them in."""

from pathlib import Path

import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.texts import read_lines
from tests.support.texts import PROMPTS, prompt_files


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
            assert "Save it as UTF-8" in str(error)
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


def test_windows_1252_is_read_with_a_warning_that_shows_a_word(caplog):
    for text in (*PROMPTS["Western"], "a dog\n" * 100_000 + "a café in Paris\n"):
        assert read(text.encode("cp1252")) == text
    assert "Is 'café' wrong?" in caplog.text


def test_few_western_files_are_refused_and_none_is_misread():
    assert len(refused(prompt_files("Western"), "cp1252")) <= 1  # of 73, which mix languages


def test_western_words_of_one_letter_do_not_pass_for_russian_ones():
    assert refused(["il gatto è nero\n", "prompt\nè un cane\n", "à la mode\n"], "cp1252") == []


@pytest.mark.parametrize(
    ("language", "encoding"), [("Russian", "cp1251"), ("Chinese", "gbk"), ("Japanese", "shift_jis")]
)
def test_other_scripts_are_refused_until_the_encoding_is_named(language, encoding):
    assert refused(prompt_files(language), encoding) == prompt_files(language)


def test_central_european_text_is_never_misread_in_silence(caplog):
    for text in prompt_files("Central European"):
        caplog.clear()
        try:
            read(text.encode("cp1250"))
            said = caplog.text
        except InputError as error:
            said = str(error)
        assert "Save it as UTF-8" in said
        assert read(text.encode("cp1250"), "cp1250") == text


def test_a_file_in_two_encodings_shows_its_damage(caplog):
    data = "prompt\né\n".encode() + "é\n".encode("cp1252")
    read(data)
    assert "Is 'Ã©' wrong?" in caplog.text
    with pytest.raises(InputError, match="isn't valid utf-8 on line 3"):
        read(data, "utf-8")


def test_the_end_mark_of_dos_is_dropped():
    assert read(b"a dog\r\n\x1a") == "a dog\n"


@pytest.mark.parametrize("name", ["klingon", "hex", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match="Unknown encoding"):
        read(b"a dog", name)
