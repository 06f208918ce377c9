"""The one reader of audio files: it gives all of a recording, or says why it cannot."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy import soundfile as sf

from support.common import UserError

MAX_CLIP_MINUTES = 10  # of a clip in a dataset
MAX_MINUTES = 12 * 60  # of any other recording
NO_SIZE = {"2130706440", "2147479552", "2147483647", "2147483648", "4294967295"}  # placeholders
# libsndfile opens a cut file without complaint, but its log shows it.
SIZES = r"(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)"
CUT_OGG = r"(?s)lacks an end-of-stream bit.*Junk after the last page"
CHUNK = rb"(?s)\0?(?!RIFF|FORM|OggS)(?:APETAGEX....|[\w ]{4})(....)"  # a name, then a size


def read(path: Path, max_minutes: float = MAX_MINUTES) -> tuple[np.ndarray, int]:
    """A whole file as (samples, channels) float32, and its rate."""
    parts, rates = zip(*blocks(path, max_minutes), strict=True)
    return np.concatenate(parts), rates[0]


def blocks(path: Path, max_minutes: float = MAX_MINUTES) -> Iterator[tuple[np.ndarray, int]]:
    """Stretches of (samples, channels) float32, each with the sample rate."""
    if not path.is_file() or not path.stat().st_size:
        raise UserError(f"{path} is {'empty' if path.is_file() else 'missing'}; restore or drop it")
    with open(path, "rb", buffering=0) as file:
        whole = "-ignore_length 1 " if file.read(12)[8:] == b"WAVE" else ""  # the header may lie
        try:
            yield from decode(file, max_minutes)
        except (sf.LibsndfileError, EOFError) as error:
            cause = error if isinstance(error, EOFError) else "is damaged or in a format not read"
            old, new = shlex.quote(str(path.absolute())), shlex.quote(f"{path.absolute()}.wav")
            raise UserError(f"{path} {cause}; convert it: ffmpeg {whole}-i {old} {new}") from None


def decode(file: BinaryIO, max_minutes: float) -> Iterator[tuple[np.ndarray, int]]:
    start, head = file.seek(0), file.read(64)
    if head.startswith(b"ID3"):  # step over the tag, and over any zeros after it
        file.seek(tag_length(head))
        head = file.read(2**20).lstrip(b"\0")
        start = file.tell() - len(head)
    end = os.fstat(file.fileno()).st_size
    file.seek(start)
    with sf.SoundFile(os.dup(file.fileno())) as sound:  # which moves the position of `file`
        sound.seekable = lambda: False  # a seek after each read would upset the MP3 decoder
        rate, total, log = sound.samplerate, 0, sound.extra_info
        # MP3, bare or in a WAV file, states its length only in such a frame.
        is_guess = sound.subtype.startswith("MPEG") and not re.search(b"Xing|Info", head[:64])
        stated = 0 if is_guess or sound.frames == 2**63 - 1 else sound.frames
        if rate > 768_000:
            raise UserError(f"{file.name} states {rate} Hz, over the limit of 768 kHz; resample it")
        while True:
            block = sound.read(min(2**17, sound.frames - total), "float32", always_2d=True)
            total += len(block)
            if max(stated, total) > max_minutes * 60 * rate:
                raise UserError(f"{file.name} is over the limit of {max_minutes} minutes; split it")
            if not len(block):
                break
            if not np.abs(block).max() < 1e12:  # a larger one's power overflows float32
                raise UserError(f"{file.name} has samples that are not finite; restore or drop it")
            yield block, rate
    lost = [int(said) - int(held) for said, held in re.findall(SIZES, log) if said not in NO_SIZE]
    is_cut_ogg = sound.format == "OGG" and (not stated or re.search(CUT_OGG, log))
    if total < stated - rate / 50 or max(lost, default=0) > 256 or is_cut_ogg:
        raise EOFError("is cut short")
    position, skip = file.tell(), tag_length(file.read(32))  # where the decoder stopped
    while skip and position + skip <= end:
        position, skip = file.seek(position + skip), tag_length(file.read(32))
    if end - position > max(256, (end - start) / 10):
        raise EOFError(f"holds more than the {total / rate:.1f} s that can be read from it")
    if not total:
        raise UserError(f"{file.name} is empty; restore or drop it")


def tag_length(head: bytes) -> int:
    """Of the tag or chunk that starts with these bytes; 0 if none does."""
    if head.startswith(b"ID3"):
        return 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
    chunk = re.match(CHUNK, head)
    if not chunk:
        return 0
    return chunk.end() + min(int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big"))
