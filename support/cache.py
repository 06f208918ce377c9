"""The feature cache: finding an entry, extracting its missing shards, and evicting others.

KEY-N.f16 is shard N of an entry: its clips' float16 segments, their float32 statistics and, since
format 5, a checksum. KEY is FEATURE-AUDIO_DIGEST-CODE_DIGEST. A metadata file, *.json, has the
source and the fingerprint of one version of the code, and under "stem" the key of its shards.
"""

import glob
import json
import math
import os
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote
lazy from concurrent.futures import ProcessPoolExecutor

import numpy as np

import features
from support import datasets, extraction, snapshots, utils
from support.cli import Options
from support.datasets import Dataset
from support.utils import GB, UserError, log
from systems import Settings

type Shard = tuple[np.ndarray, np.ndarray]  # segments, and (clips, 3, components, bands) statistics

FORMAT_VERSION = 5
CHECKSUM_BYTES = 4
CLIPS_PER_SHARD = 2048  # about 1 GB, which is the most that a crash can lose
SHARD_GLOB = f"*-{16 * '[0-9a-f]'}-[0-9]*.f16"
RESERVED_DISK_BYTES = GB  # kept free for run directories
MAX_WRITE_ATTEMPTS = 3  # per shard
CLIPS_PER_FSYNC = 128  # so that the disk writes while the workers compute


class CacheEntry:
    """One feature of one dataset's audio, in all the versions that the cache has."""

    def __init__(self, dataset: Dataset, settings: Settings, directory: Path):
        self.dataset = dataset
        self.directory = directory
        self.feature = extraction.Feature(dataset.sample_rate, settings.feature, settings.size)
        segments, statistics = extraction.extract_test_signal(self.feature)
        self.fingerprint = extraction.compute_fingerprint(segments)
        self.segment_shape = segments.shape[1:]
        self.statistics_shape = statistics.shape

        # These arrays have one element per clip, in the order of dataset.cache_order.
        lengths = [dataset.audio_info[name].sample_count for name in dataset.cache_order]
        frame_counts = [features.count_frames(length, dataset.sample_rate) for length in lengths]
        self.frame_counts = np.array(frame_counts)
        self.segment_counts = np.ceil(self.frame_counts / segments.shape[-1]).astype(np.int64)
        self.clip_bytes = self.segment_counts * segments[0].nbytes + 4 * statistics.size
        shard_starts = range(0, len(lengths), CLIPS_PER_SHARD)
        self.shard_clips = np.split(np.arange(len(lengths)), shard_starts[1:])

        self.prefix = f"{quote(settings.feature, '')}{settings.size or ''}-{dataset.audio_digest}"
        self.key = ""  # of the current code's version; write_metadata assigns it if there is none
        self.changed_files: list[str] = []  # since the last other version
        self.incompatible_keys: set[str] = set()  # versions with another fingerprint
        self.read_metadata()
        self.mark_used()

    @snapshots.ignore_reads()
    def read_metadata(self) -> None:
        """Set `key` to the most complete version whose code is equivalent to the current code."""
        current_keys = []
        for path in sorted(self.directory.glob(f"{glob.escape(self.prefix)}-*.json")):
            with suppress(ValueError):
                stored = json.loads(path.read_bytes())
                if not extraction.is_same_fingerprint(stored["probe"], self.fingerprint):
                    self.incompatible_keys.add(stored["stem"])
                settings = {"feature": self.feature.name}
                if changed_files := snapshots.list_changed_files(stored["source"], settings):
                    self.changed_files = changed_files
                elif stored["stem"] not in self.incompatible_keys:
                    current_keys.append(stored["stem"])
        self.key = min(current_keys, key=lambda key: len(self.list_missing_shards(key)), default="")

    def write_metadata(self, snapshot: snapshots.Snapshot) -> None:
        """Record that the code in `snapshot` produces the shards of `key`, or of a new key."""
        name = f"{self.prefix}-{utils.hash_values(list(snapshot.items()), self.fingerprint)}"
        self.key = self.key or name
        metadata = {"stem": self.key, "probe": self.fingerprint, "source": snapshot}
        content = json.dumps({"format": FORMAT_VERSION} | metadata).encode()
        utils.write_atomically(self.directory / f"{name}.json", content)

    def get_shard_path(self, key: str, index: int) -> Path:
        return self.directory / f"{key}-{index}.f16"

    def mark_used(self) -> None:
        """Update the shards' modification times, so that they are evicted last."""
        for index in range(len(self.shard_clips)):
            with suppress(OSError):  # the shard is missing or read-only
                os.utime(self.get_shard_path(self.key, index))

    def list_missing_shards(self, key: str) -> list[int]:
        """Return the indices of the shards that are absent or have the wrong size."""
        indices = list(range(len(self.shard_clips)))
        for index, clips in enumerate(self.shard_clips):
            with suppress(FileNotFoundError):
                size = self.get_shard_path(key, index).stat().st_size
                if size - self.clip_bytes[clips].sum() in (0, CHECKSUM_BYTES):
                    indices.remove(index)
        return indices

    def list_complete_keys(self) -> list[str]:
        """Return the keys of the complete versions, whichever code produced them."""
        paths = self.directory.glob(f"{glob.escape(self.prefix)}-*-0.f16")
        keys = sorted(path.name.removesuffix("-0.f16") for path in paths)
        return [key for key in keys if not self.list_missing_shards(key)]

    @snapshots.ignore_reads()
    def map_shard(self, index: int) -> Shard | None:
        """Map and verify a shard, which then outlives eviction. None: it is missing or damaged."""
        clips = self.shard_clips[index]
        segments_shape = (self.segment_counts[clips].sum(), *self.segment_shape)
        statistics_shape = (len(clips), *self.statistics_shape)
        with suppress(FileNotFoundError, ValueError, TypeError):  # missing, empty or too short
            content = np.memmap(self.get_shard_path(self.key, index), mode="r")
            segments = np.ndarray(segments_shape, np.float16, content)
            statistics = np.ndarray(statistics_shape, np.float32, content, segments.nbytes)
            checksum = zlib.crc32(statistics, zlib.crc32(sum_segments(segments)))
            stored_checksum = content[segments.nbytes + statistics.nbytes :].tobytes()
            if stored_checksum in (b"", checksum.to_bytes(CHECKSUM_BYTES)):
                return segments, statistics
        return None


def sum_segments(segments: np.ndarray) -> np.ndarray:
    """Sum each segment's 32-bit words. A CRC of these sums is 8 times faster than of the bytes."""
    rows = segments.reshape(len(segments), -1)
    return rows[:, : rows.shape[1] // 2 * 2].view(np.uint32).sum(axis=1, dtype=np.uint32)


def prepare_entry(entry: CacheEntry, options: Options, *protected: CacheEntry) -> list[Shard]:
    """Return the shards, extracting missing or damaged ones without evicting `protected`."""
    shards = [entry.map_shard(index) for index in range(len(entry.shard_clips))]
    missing_indices = [index for index, shard in enumerate(shards) if not shard]
    if not missing_indices:
        return [shard for shard in shards if shard]
    missing_path = entry.get_shard_path(entry.key, missing_indices[0])
    if not entry.dataset.has_audio:
        keep_other_version(entry, options, missing_path)
        return prepare_entry(entry, options._replace(keep=False, keep_features=False))

    clips = [clip for index in missing_indices for clip in entry.shard_clips[index]]
    protected_keys = {other.key for other in [entry, *protected] if other.key}
    evict_shards(entry.directory, entry.clip_bytes[clips].sum(), options.cache_gb, protected_keys)
    message = f"extracting {entry.feature} from {len(clips)} clips"
    if entry.key:
        message += f", as {missing_path} is missing or damaged"
    elif entry.changed_files:
        message += f", as the code has changed ({', '.join(entry.changed_files)})"
    log(message)

    start_time = time.time()  # a temporary file that stays older than this is abandoned
    worker_count = extraction.count_workers(int(entry.frame_counts.max()))
    with extraction.start_workers(worker_count) as pool:
        entry.write_metadata(extraction.get_verified_snapshot(pool, worker_count, entry.feature))
        for index in utils.show_progress(missing_indices, "caching", len(missing_indices), "shard"):
            shards[index] = entry.map_shard(index) or extract_shard(entry, index, pool)
    utils.delete_abandoned_files(entry.directory, "*.f16", time.time() - start_time)
    return [shard for shard in shards if shard]


def extract_shard(entry: CacheEntry, index: int, pool: ProcessPoolExecutor) -> Shard:
    """Write and map a shard. Start again if a concurrent process deletes the file meanwhile."""
    for _ in range(MAX_WRITE_ATTEMPTS):
        with suppress(FileNotFoundError):
            write_shard(entry, index, pool)
        if shard := entry.map_shard(index):
            return shard
    raise UserError(f"{entry.directory} loses or damages new shards; name another with --cache")


def write_shard(entry: CacheEntry, index: int, pool: ProcessPoolExecutor) -> None:
    """Write the shard in sequence, as some network mounts require."""
    clips = entry.shard_clips[index].tolist()
    directory = datasets.get_audio_directory(entry.dataset.path)
    paths = [directory / entry.dataset.cache_order[clip] for clip in clips]
    extract = partial(extraction.extract_clip, entry.feature)
    outputs = extraction.map_in_workers(pool, extract, paths, chunk_size=4)
    outputs = utils.show_progress(outputs, "extracting", len(entry.clip_bytes), "clip", clips[0])
    shard_statistics = bytearray()
    checksum = 0
    with utils.open_atomically(entry.get_shard_path(entry.key, index)) as file:
        for clip, path, (segments, statistics) in zip(clips, paths, outputs, strict=True):
            expected_shape = (int(entry.segment_counts[clip]), *entry.segment_shape)
            source = f"feature {entry.feature} of {path}"
            if segments.shape != expected_shape:
                raise UserError(f"{source} has shape {segments.shape}; expected {expected_shape}")
            if not np.abs(statistics[1:]).max() < np.finfo(np.float16).max:
                raise UserError(f"{source} is not finite in float16; see features.py")
            file.write(segments.tobytes())
            checksum = zlib.crc32(sum_segments(segments), checksum)
            shard_statistics += statistics.astype(np.float32).tobytes()
            if (clip + 1) % CLIPS_PER_FSYNC == 0:
                os.fsync(file.fileno())
        checksum = zlib.crc32(shard_statistics, checksum)
        file.write(shard_statistics + checksum.to_bytes(CHECKSUM_BYTES))


def keep_other_version(entry: CacheEntry, options: Options, missing_path: Path) -> None:
    """Implement --keep-features: without the audio, use the shards that other code produced."""
    keys = sorted({*entry.list_complete_keys()} - {entry.key, *entry.incompatible_keys})
    if len(keys) == 1 and (options.keep or options.keep_features):
        entry.key = keys[0]
        log(f"keeping feature {entry.feature}, which other code extracted")
        with extraction.start_workers(1) as pool, utils.allow_read_only():
            entry.write_metadata(extraction.get_verified_snapshot(pool, 1, entry.feature))
        return
    reason = f"{entry.directory} lacks the feature {entry.feature} as features.py now defines it"
    hint = "restore the audio"
    if entry.dataset.name in datasets.TAU_TITLES:
        hint += f" with `python tools/download.py {entry.dataset.name}`"
    if entry.key:
        reason = f"{missing_path} is missing or damaged"
        hint = f"copy that file again, or {hint}"
    if len(keys) == 1:
        hint = f"add --keep-features to use the version that other code extracted, or {hint}"
    elif keys:
        hint = f"for --keep-features, leave only one of {' and '.join(keys)}, or {hint}"
    raise UserError(f"{reason}, and the audio of {entry.dataset.path} is missing; {hint}")


def prepare_entries(entries: list[CacheEntry], options: Options) -> None:
    """Implement --prepare: make all `entries` complete at the same time."""
    entries = list({entry.prefix: entry for entry in entries}.values())
    total_gb = sum(entry.clip_bytes.sum() for entry in entries) / GB
    if total_gb > options.cache_gb:
        required_gb = math.ceil(total_gb) if total_gb > 1 else math.ceil(total_gb * 1000) / 1000
        raise UserError(
            f"these features take {total_gb:.3g} GB together, and the cache limit is"
            f" {options.cache_gb:g} GB; add --cache-gb {required_gb}, or prepare fewer systems"
        )
    for entry in entries:
        prepare_entry(entry, options, *entries)
        size = f"{entry.clip_bytes.sum() / GB:.3g} GB"
        log(f"{entry.directory} has the feature {entry.feature} of {entry.dataset.name} ({size})")


@snapshots.ignore_reads()
def list_irreplaceable_digests(directory: Path) -> set[str]:
    """Return the audio digests whose features could not be extracted again."""
    manifests = datasets.load_manifests(directory)
    digests = {manifest["audio_key"] for manifest in manifests}
    for manifest in manifests:
        audio_directory = datasets.get_audio_directory(Path(manifest["source"]))
        if all(os.path.exists(os.path.join(audio_directory, name)) for name in manifest["audio"]):
            digests.discard(manifest["audio_key"])
    return digests


def evict_shards(
    directory: Path, required_bytes: int, limit_gb: float, protected_keys: set[str]
) -> None:
    """Delete the least recently used shards until `required_bytes` fit the limit and the disk."""
    utils.delete_abandoned_files(directory, "*.f16", timeout_seconds=3600)
    statuses = {}
    for path in directory.glob(SHARD_GLOB):
        with suppress(OSError):  # a concurrent process may have deleted it
            statuses[path] = path.stat()
    free_bytes = utils.get_free_bytes(directory)
    used_bytes = sum(status.st_size for status in statuses.values())
    available_bytes = min(limit_gb * GB - used_bytes, free_bytes - RESERVED_DISK_BYTES)
    if required_bytes <= available_bytes:
        return

    protected = protected_keys | list_irreplaceable_digests(directory)  # both occur in shard names
    evictable = [path for path in statuses if not any(text in path.name for text in protected)]
    max_free_bytes = free_bytes + sum(statuses[path].st_size for path in evictable)
    if required_bytes > max_free_bytes:
        raise UserError(
            f"the features need {required_bytes / GB:.3g} GB in {directory}, which can hold"
            f" {max_free_bytes / GB:.3g} GB; free some space or name another directory with --cache"
        )
    for path in sorted(evictable, key=lambda path: statuses[path].st_mtime):
        if required_bytes > available_bytes:
            with suppress(OSError):  # Windows cannot delete a shard that is in use
                path.unlink()
            available_bytes += statuses[path].st_size
