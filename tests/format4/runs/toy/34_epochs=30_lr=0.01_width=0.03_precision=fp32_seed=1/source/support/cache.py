"""The feature cache: finding an entry, extracting its missing shards, and evicting others.

KEY-N.f16 is shard N of an entry: its clips' float16 segments, then their float32 statistics. KEY is
FEATURE-AUDIO_DIGEST-CODE_DIGEST. A metadata file, *.json, has the source and the fingerprint of one
version of the code, and under "stem" the key of the shards that this version produces.
"""

import glob
import json
import math
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import batched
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

FORMAT_VERSION = 4
CLIPS_PER_SHARD = 2048  # about 1 GB, which is the most that a crash can lose
SHARD_PATTERN = re.compile(r".*-[0-9a-f]{16}-\d+\.f16")
RESERVED_DISK_BYTES = GB  # kept free for run directories
CLIPS_PER_FSYNC = 128  # so that the disk writes while the workers compute


class CacheEntry:
    """One feature of one dataset's audio, in all the versions that the cache has."""

    def __init__(self, dataset: Dataset, settings: Settings, directory: Path):
        self.dataset, self.directory = dataset, directory
        self.feature = extraction.Feature(dataset.sample_rate, settings.feature, settings.size)
        segments, statistics = extraction.extract_test_signal(self.feature)
        self.fingerprint = extraction.compute_fingerprint(segments)
        self.segment_shape, self.statistics_shape = segments.shape[1:], statistics.shape

        # These arrays have one element per clip, in the order of dataset.cache_order.
        lengths = [dataset.audio_info[name].sample_count for name in dataset.cache_order]
        self.frame_counts = np.array(
            [features.count_frames(n, dataset.sample_rate) for n in lengths]
        )
        self.segment_counts = np.ceil(self.frame_counts / segments.shape[-1]).astype(np.int64)
        self.clip_bytes = self.segment_counts * segments[0].nbytes + 4 * statistics.size
        shards = batched(range(len(lengths)), CLIPS_PER_SHARD, strict=False)
        self.shard_clips = [list(clip_indices) for clip_indices in shards]

        self.prefix = f"{quote(settings.feature, '')}{settings.size or ''}-{dataset.audio_digest}"
        self.key = ""  # of the current code's version; write_metadata assigns it if there is none
        self.changed_files: list[str] = []  # since the last other version
        self.incompatible_keys: set[str] = set()  # versions with another fingerprint
        self.read_metadata()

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

    def list_missing_shards(self, key: str) -> list[int]:
        """Return the indices of the shards that are absent or have the wrong size."""
        indices = []
        for index, clips in enumerate(self.shard_clips):
            path = self.get_shard_path(key, index)
            if not path.exists() or path.stat().st_size != self.clip_bytes[clips].sum():
                indices.append(index)
        return indices

    def list_complete_keys(self) -> list[str]:
        """Return the keys of the complete versions, whichever code produced them."""
        paths = self.directory.glob(f"{glob.escape(self.prefix)}-*-0.f16")
        keys = sorted(path.name.removesuffix("-0.f16") for path in paths)
        return [key for key in keys if not self.list_missing_shards(key)]

    @snapshots.ignore_reads()
    def map_shard(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the shard's memory-mapped segments and its (clips, 3, components, bands)."""
        path = self.get_shard_path(self.key, index)
        with utils.allow_read_only():
            os.utime(path)  # eviction is by modification time
        shape = (self.segment_counts[self.shard_clips[index]].sum(), *self.segment_shape)
        segments = np.asarray(np.memmap(path, np.float16, "r", shape=shape))
        statistics = np.fromfile(path, np.float32, offset=segments.nbytes)
        return segments, statistics.reshape(-1, *self.statistics_shape)


def prepare_entry(
    entry: CacheEntry, options: Options, protected_entries: Collection[CacheEntry] = ()
) -> None:
    """Make `entry` complete, without evicting `protected_entries`."""
    missing_shards = entry.list_missing_shards(entry.key)
    if not missing_shards:
        return
    if not entry.dataset.has_audio:
        return keep_other_version(entry, options)

    clips = [clip for index in missing_shards for clip in entry.shard_clips[index]]
    protected_keys = {other.key for other in [entry, *protected_entries] if other.key}
    evict_shards(entry.directory, entry.clip_bytes[clips].sum(), options.cache_gb, protected_keys)
    message = f"extracting {entry.feature} from {len(clips)} clips"
    if entry.changed_files and not entry.key:
        message += f", as the code has changed ({', '.join(entry.changed_files)})"
    log(message)

    worker_count = extraction.count_workers(int(entry.frame_counts.max()))
    with extraction.start_workers(worker_count) as pool:
        entry.write_metadata(extraction.get_verified_snapshot(pool, worker_count, entry.feature))
        for index in entry.list_missing_shards(entry.key):
            write_shard(entry, index, pool)


def write_shard(entry: CacheEntry, index: int, pool: ProcessPoolExecutor) -> None:
    """Have the workers write the shard's segments, then append the statistics that they return."""
    dataset, clips = entry.dataset, entry.shard_clips[index]
    directory, tasks, offset = datasets.get_audio_directory(dataset.path), [], 0
    for clip in clips:
        shape = (int(entry.segment_counts[clip]), *entry.segment_shape)
        tasks.append((directory / dataset.cache_order[clip], offset, shape))
        offset += 2 * math.prod(shape)
    with utils.open_atomically(entry.get_shard_path(entry.key, index)) as file:
        extract = partial(extraction.extract_clip, entry.feature, file.name)
        outputs = extraction.map_in_workers(pool, extract, tasks, chunk_size=4)
        statistics, total = [], len(entry.clip_bytes)
        for output in utils.show_progress(outputs, "extracting", total, "clip", clips[0]):
            statistics.append(output)
            if len(statistics) % CLIPS_PER_FSYNC == 0:
                os.fsync(file.fileno())
        file.seek(offset)
        file.write(np.array(statistics, np.float32).tobytes())


def keep_other_version(entry: CacheEntry, options: Options) -> None:
    """Implement --keep-features: without the audio, use the shards that other code produced."""
    keys = [key for key in entry.list_complete_keys() if key not in entry.incompatible_keys]
    if len(keys) == 1 and (options.keep or options.keep_features):
        entry.key = keys[0]
        log(f"keeping feature {entry.feature}, which other code extracted")
        with extraction.start_workers(1) as pool, utils.allow_read_only():
            entry.write_metadata(extraction.get_verified_snapshot(pool, 1, entry.feature))
        return
    hint = "restore the audio"
    if entry.dataset.name in datasets.TAU_TITLES:
        hint += f" with `python tools/download.py {entry.dataset.name}`"
    if len(keys) == 1:
        hint = f"add --keep-features to use the version that other code extracted, or {hint}"
    elif keys:
        hint = f"for --keep-features, leave only one of {' and '.join(keys)}, or {hint}"
    raise UserError(
        f"{entry.directory} lacks the feature {entry.feature} as features.py now defines it, and"
        f" the audio of {entry.dataset.path} is missing; {hint}"
    )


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
        prepare_entry(entry, options, entries)
        size = f"{entry.clip_bytes.sum() / GB:.3g} GB"
        log(f"{entry.directory} has the feature {entry.feature} of {entry.dataset.name} ({size})")


@snapshots.ignore_reads()
def list_irreplaceable_digests(directory: Path) -> set[str]:
    """Return the audio digests whose features could not be extracted again."""
    digests, replaceable_digests = set(), set()
    for manifest in datasets.load_manifests(directory):
        digests.add(manifest["audio_key"])
        audio_directory = datasets.get_audio_directory(Path(manifest["source"]))
        if all(os.path.exists(os.path.join(audio_directory, name)) for name in manifest["audio"]):
            replaceable_digests.add(manifest["audio_key"])
    return digests - replaceable_digests


def evict_shards(
    directory: Path, required_bytes: int, limit_gb: float, protected_keys: set[str]
) -> None:
    """Delete the least recently used shards until `required_bytes` fit the limit and the disk."""
    directory.mkdir(parents=True, exist_ok=True)
    utils.delete_abandoned_files(directory, "*.f16", timeout_seconds=3600)
    statuses = {}
    for path in directory.iterdir():
        if SHARD_PATTERN.fullmatch(path.name):
            with suppress(OSError):  # a concurrent process may have deleted it
                statuses[path] = path.stat()
    free_bytes = shutil.disk_usage(directory).free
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
