"""Finding, decoding and chunking audio files. A file is decoded completely or rejected."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy import soundfile

from support.utils import UserError

type Block = tuple[np.ndarray, int]  # (samples, channels) float32, and the sample rate

MAX_CLIP_MINUTES = 10  # of a clip in a dataset
MAX_RECORDING_MINUTES = 12 * 60  # of any other file
MAX_SAMPLE_RATE = 768_000
MAX_AMPLITUDE = 1e12  # the power of a larger sample overflows float32
BLOCK_SAMPLES = 2**17
SAMPLE_TYPES = ("float64", "float32", "int32", "int16")  # those that soundfile returns

# Formats that libsndfile cannot decode are included, so that such a file is reported, not skipped.
SUFFIXES = """
    wav wave bwf rf64 w64 flac ogg oga opus spx mp3 mp2 mpga aif aiff aifc caf au snd voc sph
    m4a m4b m4r aac ac3 dts wma amr awb ape wv tta mka weba ra gsm dss ds2 dsf qta 3ga
    mp4 m4v mov mkv webm avi wmv asf flv mpg mpeg mts m2ts ogv 3gp 3gpp 3g2
""".split()
SUFFIX_PATTERN = re.compile(rf"\.({'|'.join(SUFFIXES)})\b", re.IGNORECASE)
IGNORED_NAMES = {"__macosx", "$recycle.bin", "system volume information", "lost+found", "@eadir"}

# libsndfile opens a truncated file without an error, but reports it in its log.
SIZE_MISMATCH_PATTERN = r"(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)"
TRUNCATED_OGG_PATTERN = r"(?s)lacks an end-of-stream bit.*Junk after the last page"
PLACEHOLDER_SIZES = {"2130706440", "2147479552", "2147483647", "2147483648", "4294967295"}
UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's frame count if the header has none
TAG_HEADER_PATTERN = rb"(?s)\0?(?!RIFF|FORM|OggS)(?:APETAGEX....|[\w ]{4})(....)"  # name, size
TOLERATED_BYTES = 256  # missing or left over, as from a header counted twice or an ID3v1 tag


def is_ignored(name: str) -> bool:
    """Return whether `name` is a hidden file or one that an operating system creates."""
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES


def list_directory(directory: Path) -> list[Path]:
    """Return the entries that are not ignored, in natural order: 2.wav before 10.wav."""
    paths = [path for path in directory.iterdir() if not is_ignored(path.name)]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))


def list_audio_files(directory: Path, visited: dict[Path, Path] | None = None) -> list[Path]:
    """Return the audio files and broken links below `directory`, recursively."""
    target, visited = directory.resolve(), visited or {}
    if visited and directory.parent.resolve().is_relative_to(target):
        raise UserError(f"{directory} is a link to a directory above it; delete the link")
    if target in visited:
        raise UserError(f"{directory} and {visited[target]} are one directory; delete the link")
    visited[target] = directory
    paths = []
    for path in list_directory(directory):
        if path.is_dir():
            paths += list_audio_files(path, visited)
        elif SUFFIX_PATTERN.fullmatch(path.suffix) or not path.exists():
            paths.append(path)
    return paths


def read_file(path: Path, max_minutes: float = MAX_RECORDING_MINUTES) -> Block:
    blocks, sample_rates = zip(*read_blocks(path, max_minutes), strict=True)
    return np.concatenate(blocks), sample_rates[0]


def read_blocks(path: Path, max_minutes: float = MAX_RECORDING_MINUTES) -> Iterator[Block]:
    """Yield the file's samples in blocks. Raise UserError unless all of it can be decoded."""
    if not path.is_file() or not path.stat().st_size:
        state = "empty" if path.is_file() else "missing"
        raise UserError(f"{path} is {state}; restore it or leave it out")
    with open(path, "rb", buffering=0) as file:
        header = file.read(64)
        if header.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer; run `git lfs pull` in its repository")
        try:
            yield from decode_file(file, max_minutes)
        except (soundfile.LibsndfileError, EOFError) as error:
            reason = error if isinstance(error, EOFError) else "is damaged or not supported"
            flags = ["-ignore_length", "1"] if header[8:12] == b"WAVE" else []
            command = ["ffmpeg", *flags, "-i", str(path.absolute()), f"{path.absolute()}.wav"]
            raise UserError(f"{path} {reason}; convert it: {shlex.join(command)}") from None


def decode_file(file: BinaryIO, max_minutes: float) -> Iterator[Block]:
    """Yield blocks from an unbuffered file. Raise EOFError if only a part of it is decoded."""
    start, header = skip_id3_tag(file)
    # On Windows, libsndfile leaks a descriptor that it is told to close. Elsewhere it gets a
    # duplicate, because version 1.2.0 closes the descriptor after a failed open regardless.
    is_duplicate = os.name != "nt"
    descriptor = os.dup(file.fileno()) if is_duplicate else file.fileno()
    with soundfile.SoundFile(descriptor, closefd=is_duplicate) as sound:
        sound.seekable = lambda: False  # soundfile's seek after each read corrupts MP3 decoding
        sample_rate, sample_count, open_log = sound.samplerate, 0, sound.extra_info
        if sample_rate > MAX_SAMPLE_RATE:
            raise UserError(f"{file.name} has {sample_rate} Hz; resample it to at most 768 kHz")
        # Without a Xing or Info frame, the length of MP3 data is only libsndfile's estimate.
        is_estimate = sound.subtype.startswith("MPEG") and not re.search(b"Xing|Info", header)
        expected_count = 0 if is_estimate or sound.frames == UNKNOWN_LENGTH else sound.frames
        while True:
            read_count = min(BLOCK_SAMPLES, sound.frames - sample_count)
            samples = sound.read(read_count, "float32", always_2d=True)
            sample_count += len(samples)
            if max(expected_count, sample_count) > max_minutes * 60 * sample_rate:
                raise UserError(f"{file.name} is over the limit of {max_minutes} minutes; split it")
            if not len(samples):
                break
            if not np.abs(samples).max() < MAX_AMPLITUDE:
                raise UserError(f"{file.name} has samples that are not finite; restore it")
            yield samples, sample_rate

    is_truncated = sample_count < expected_count - 0.02 * sample_rate
    for header_size, actual_size in re.findall(SIZE_MISMATCH_PATTERN, open_log):
        if header_size not in PLACEHOLDER_SIZES:
            is_truncated |= int(header_size) - int(actual_size) > TOLERATED_BYTES
    if sound.format == "OGG":
        is_truncated |= not expected_count or bool(re.search(TRUNCATED_OGG_PATTERN, open_log))
    if is_truncated:
        raise EOFError("is truncated")
    end = os.fstat(file.fileno()).st_size
    if end - skip_trailing_tags(file, end) > max(TOLERATED_BYTES, (end - start) / 10):
        raise EOFError(f"has undecodable data after {sample_count / sample_rate:.1f} s")
    if not sample_count:
        raise UserError(f"{file.name} is empty; restore it or leave it out")


def skip_id3_tag(file: BinaryIO) -> tuple[int, bytes]:
    """Seek past a leading ID3 tag and its zero padding. Return that offset and 64 bytes from it."""
    offset, header = file.seek(0), file.read(64)
    if header.startswith(b"ID3"):
        file.seek(get_tag_size(header))
        header = file.read(2**20).lstrip(b"\0")
        offset = file.tell() - len(header)
    return file.seek(offset), header[:64]


def skip_trailing_tags(file: BinaryIO, end: int) -> int:
    """Return the offset after any metadata that follows the position where decoding stopped."""
    offset = file.tell()
    while (tag_size := get_tag_size(file.read(32))) and offset + tag_size <= end:
        offset = file.seek(offset + tag_size)
    return offset


def get_tag_size(header: bytes) -> int:
    """Return the size of the ID3 tag, APE tag or RIFF chunk that starts with `header`, or 0."""
    if header.startswith(b"ID3"):  # bytes 6 to 9 hold the size, 7 bits each
        return 10 + sum(byte << 7 * index for index, byte in enumerate(header[9:5:-1]))
    tag = re.match(TAG_HEADER_PATTERN, header)
    if not tag:
        return 0
    return tag.end() + min(int.from_bytes(tag[1], "little"), int.from_bytes(tag[1], "big"))


def convert_to_block(wave: np.ndarray, sample_rate: int) -> Block:
    """Validate and convert an array as soundfile.read returns it."""
    wave = np.asarray(wave)
    if wave.dtype.name not in SAMPLE_TYPES:
        raise ValueError(f"wave.dtype must be one of {', '.join(SAMPLE_TYPES)}, not {wave.dtype}")
    if wave.ndim == 1:
        wave = wave[:, None]
    if wave.ndim != 2 or not wave.size or wave.shape[1] > max(len(wave), 8):
        raise ValueError(f"wave.shape must be (samples,) or (samples, channels), not {wave.shape}")
    if not np.isfinite(wave).all():
        raise ValueError("wave has samples that are not finite")
    if wave.dtype.kind == "i":
        wave = wave / -float(np.iinfo(wave.dtype).min)
    return wave.astype(np.float32, copy=False), sample_rate


def split_chunks(blocks: Iterable[Block], seconds: float, min_seconds: float) -> Iterator[Block]:
    """Regroup `blocks` into chunks of `seconds`. Drop a remainder of at most `min_seconds`,
    unless it is the only chunk."""
    buffer: list[np.ndarray] = []
    is_only_chunk = True
    for block, sample_rate in blocks:
        buffer.append(block)
        chunk_length = max(1, round(seconds * sample_rate))
        if sum(map(len, buffer)) >= chunk_length:
            samples = np.concatenate(buffer)
            end = len(samples) - len(samples) % chunk_length
            for start in range(0, end, chunk_length):
                yield samples[start : start + chunk_length], sample_rate
            buffer, is_only_chunk = [samples[end:]], False
    if is_only_chunk or sum(map(len, buffer)) > min_seconds * sample_rate:
        yield np.concatenate(buffer), sample_rate
