"""A recording is read completely, or refused with a one-line error."""

import io
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
from conftest import SAMPLE_RATE, posix

from support.audio import list_audio_files, read_blocks
from support.utils import UserError

NOISE = np.random.default_rng(0).normal(0, 0.1, 3 * SAMPLE_RATE)
COVER_ART = np.random.default_rng(1).bytes(100_000)
ID3V1_TAG = b"TAG" + b"title".ljust(125)
LYRICS3_TAG = b"LYRICSBEGINLYR03000" + 1000 * b"la " + b"003019LYRICS200"
FORMATS = ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "OGG", "MP3"]


def encode(format, wave=NOISE, subtype=None):
    buffer = io.BytesIO()
    sf.write(buffer, wave, SAMPLE_RATE, subtype, format=format)
    return buffer.getvalue()


def set_data_size(size):
    wav = encode("WAV")
    return wav[:40] + struct.pack("<I", size) + wav[44:]


def make_id3_tag(body):
    return b"ID3\3\0\0" + bytes(len(body) >> 7 * index & 127 for index in (3, 2, 1, 0)) + body


def make_ape_tag(body):
    header = b"APETAGEX" + struct.pack("<IIII", 2000, len(body) + 32, 1, 0) + bytes(8)
    return header + body + header


def set_aiff_size(size):
    start, name, rest = encode("AIFF").partition(b"SSND")
    return start + name + struct.pack(">I", size) + rest[4:]


def wrap_in_wav(mp3):
    """Return a WAV file whose data is MPEG frames without a count, as old recorders wrote."""
    mp3 = mp3[mp3.index(b"\xff\xfb", 4) :]  # from the second frame on
    form = struct.pack("<HHIIHHHHIHHH", 0x55, 1, SAMPLE_RATE, 4000, 1, 0, 12, 1, 2, 417, 1, 1393)
    body = b"WAVEfmt " + struct.pack("<I", 30) + form + b"data" + struct.pack("<I", len(mp3)) + mp3
    return b"RIFF" + struct.pack("<I", len(body)) + body


def clear_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(4) + flac[26:]


def read_duration(content, name="clip"):
    Path(name).write_bytes(content)
    return sum(len(block) / sample_rate for block, sample_rate in read_blocks(Path(name), 10))


COMPLETE_FILES = {format: lambda format=format: encode(format) for format in FORMATS} | {
    "size counts the header": lambda: set_data_size(2 * len(NOISE) + 44),
    "placeholder size": lambda: set_data_size(0xFFFFFFFF),
    "sox's placeholder": lambda: set_data_size(0x7FFFF000),
    "placeholder rounded to 24-bit samples": lambda: set_data_size(0x7FFFEFFF),
    "rounded placeholder in AIFF": lambda: set_aiff_size(0x7F000007),
    "RF64 with no count": lambda: encode("RF64")[:36] + bytes(8) + encode("RF64")[44:],
    "FLAC with no length": lambda: clear_length(encode("FLAC")),
    "tag after FLAC": lambda: encode("FLAC") + b"TAG" + bytes(125),
    "chunk after WAV": lambda: (
        encode("WAV") + b"id3 " + struct.pack("<I", len(COVER_ART)) + COVER_ART
    ),
    "cover before MP3": lambda: make_id3_tag(COVER_ART) + encode("MP3"),
    "padding after the tag": lambda: make_id3_tag(bytes(100)) + bytes(3000) + encode("MP3"),
    "ID3 after MP3": lambda: encode("MP3") + make_id3_tag(COVER_ART),
    "cover after MP3": lambda: encode("MP3") + make_ape_tag(COVER_ART),
    "cover after FLAC": lambda: encode("FLAC") + make_ape_tag(COVER_ART),
    "three tags": lambda: encode("MP3") + make_ape_tag(COVER_ART) + LYRICS3_TAG + ID3V1_TAG,
    "zero padding": lambda: encode("MP3") + bytes(100_000),
    "chunk after AIFF": lambda: encode("AIFF") + b"ID3 " + struct.pack(">I", 999) + COVER_ART[:999],
    "chunk after CAF": lambda: encode("CAF") + b"ovvw" + struct.pack(">Q", 999) + COVER_ART[:999],
}


@pytest.mark.parametrize("kind", COMPLETE_FILES)
def test_complete_file_is_read_completely(kind):
    assert read_duration(COMPLETE_FILES[kind]()) == pytest.approx(3)


def test_mp3_in_a_wav_is_read_unless_truncated():
    buffer = io.BytesIO()  # its quiet start suggests too long a length
    sf.write(buffer, np.concatenate([np.zeros(SAMPLE_RATE), NOISE]), SAMPLE_RATE, format="MP3")
    wav = wrap_in_wav(buffer.getvalue())
    assert read_duration(wav) == pytest.approx(4, abs=0.1)
    with pytest.raises(UserError, match="clip"):
        read_duration(wav[: len(wav) // 2])


def encode_vbr_without_frame_count():
    """Return an MP3 file whose first frames suggest too short a length."""
    return encode("MP3", np.concatenate([3 * NOISE, np.zeros(30 * SAMPLE_RATE)])).replace(
        b"Xing", bytes(4)
    )


PARTLY_READABLE_FILES = {
    "joined MP3": lambda: encode("MP3") + make_id3_tag(bytes(50)) + encode("MP3"),
    "chained Ogg": lambda: encode("OGG") + encode("OGG"),
    "joined WAV": lambda: encode("WAV") + encode("WAV"),
    "stale size": lambda: set_data_size(2 * SAMPLE_RATE),
    "stale size by 2%": lambda: set_data_size(2 * len(NOISE) - 5000),
    "never finalised": lambda: set_data_size(0),
    "variable rate": encode_vbr_without_frame_count,
    "m4a": lambda: b"\0\0\0\x18ftypM4A " + COVER_ART,
    "web page": lambda: b"<html>Not found</html>",
}
for format in FORMATS:
    PARTLY_READABLE_FILES[f"truncated {format}"] = lambda f=format: encode(f)[
        : len(encode(f)) * 2 // 3
    ]


@pytest.mark.parametrize("kind", PARTLY_READABLE_FILES)
def test_partly_readable_file_is_refused_with_an_ffmpeg_command(kind):
    with pytest.raises(UserError, match=r"it's; x.m4a[^\n]*ffmpeg .*-i '.*it'\"'\"'s; x.m4a' "):
        read_duration(PARTLY_READABLE_FILES[kind](), "it's; x.m4a")


@pytest.mark.parametrize("separator", [b"", ID3V1_TAG], ids=["adjacent", "after a tag"])
@pytest.mark.parametrize("format", FORMATS)
def test_short_appended_recording_is_read_or_refused(format, separator):
    content = encode(format) + separator + encode(format, NOISE[: SAMPLE_RATE // 20])
    try:
        assert read_duration(content) >= 3.05
    except UserError as error:
        assert "ffmpeg" in str(error)


@pytest.mark.parametrize(
    "content, error",
    [
        (b"", "clip"),
        (encode("WAV", np.zeros(0)), "clip"),
        (encode("WAV", [0, np.nan], "FLOAT"), "clip.*finite"),
        (encode("WAV")[:24] + struct.pack("<I", 2**30) + encode("WAV")[28:], "clip.*1073741824"),
        (encode("WAV")[:24] + struct.pack("<I", 100) + encode("WAV")[28:], r"clip.*\b10\b"),
    ],
    ids=range(5),
)
def test_other_errors_name_the_file(content, error):
    with pytest.raises(UserError, match=error):
        read_duration(content)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_file_name_that_is_not_utf_8():
    assert read_duration(encode("WAV"), os.fsdecode(b"caf\xe9.wav")) == pytest.approx(3)


def test_directory_lists_audio_and_video_without_ignored_names():
    Path("$RECYCLE.BIN").mkdir()
    for name in "10.CAF", "2.webm", "3.m4a", "notes.txt", "._2.wav", "$RECYCLE.BIN/1.wav":
        Path(name).touch()
    assert list(map(str, list_audio_files(Path()))) == ["2.webm", "3.m4a", "10.CAF"]


@posix
@pytest.mark.parametrize("target", ["..", "../..", "../b"])
def test_symlink_never_duplicates_clips(target):
    Path("set/a").mkdir(parents=True)
    Path("set/b").mkdir()
    Path("set/a/link").symlink_to(target)
    with pytest.raises(UserError, match="set.a.link"):
        list_audio_files(Path("set"))


def test_git_lfs_pointer_names_git_lfs_pull():
    Path("a.wav").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UserError, match="a.wav .*git lfs pull"):
        list(read_blocks(Path("a.wav")))


def test_more_files_than_windows_has_descriptors_can_be_read():
    sf.write("a.wav", np.zeros(10), 8000)
    assert sum(len(list(read_blocks(Path("a.wav")))) for _ in range(8300)) == 8300
