"""Downloading and unpacking the TAU sets, from Zenodo or from archives that the user has."""

import csv
import os
import re
import shutil
import ssl
import time
import urllib.request
import zipfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError, URLError

from support import audio, cache, clip_tables, datasets, utils
from support.cli import Options
from support.datasets import DOWNLOAD_DIRECTORY, TAU_DIRECTORIES
from support.utils import GB, UserError, log
from systems import Settings

ZENODO_RECORDS = {"device": 3819968, "city": 2589280, "evaluation": 3685828}
REQUIRED_TABLES = {
    "device": ["evaluation_setup/fold1_train.csv", "evaluation_setup/fold1_evaluate.csv"],
    "city": ["meta.csv"],
    "evaluation": ["evaluation_setup/fold1_test.csv"],
}
ARCHIVE_INDEX = Path(__file__).with_name("archives.csv")  # a set's tables precede its audio
UNPACKED_RATIO = 1.2  # of a set's audio to its archives, rounded up
RETRY_DELAYS_SECONDS = (2, 5, 15, 60, 60, 120)  # Zenodo's rate limit is per minute
MAX_RETRY_DELAY_SECONDS = 300  # caps a Retry-After header
MAX_ATTEMPTS = 100  # per archive, even if each attempt makes progress
USER_AGENT = "robust-asc (reproduction of Wu and Lee's acoustic scene classification)"
MANUAL_HINT = "download the archives with a browser, and name their directory with --archives"
LICENCE = (
    "The TAU sets are by T. Heittola, A. Mesaros and T. Virtanen, Tampere University. Their licence"
    " allows experimental, non-commercial use only."
)


class Archive(NamedTuple):
    name: str
    url: str
    byte_count: int
    md5: str
    download_path: Path
    user_path: Path | None  # the user's own copy, which is never modified


def fetch_dataset(
    argument: str, settings_list: list[Settings], options: Options
) -> datasets.Dataset:
    """Load a dataset. Download a TAU set first, unless it is complete or the cache has a version
    of each feature that `settings_list` needs."""
    if argument in datasets.TAU_TITLES:
        with suppress(UserError):
            dataset = datasets.load_dataset(argument, settings_list[0], options)
            entries = (cache.CacheEntry(dataset, s, options.cache) for s in settings_list)
            if dataset.has_audio or all(entry.list_complete_keys() for entry in entries):
                return dataset
        download_sets([argument], options)
    return datasets.load_dataset(argument, settings_list[0], options)


def list_missing_files(name: str, directory: Path) -> tuple[set[Path], float]:
    """Return a set's missing tables or else clips, and the missing fraction of its audio."""
    missing = {directory / n for n in REQUIRED_TABLES[name] if not (directory / n).exists()}
    if missing:
        return missing, 1
    paths = set()
    for table in filter(Path.exists, {directory / n for n in [*REQUIRED_TABLES[name], "meta.csv"]}):
        rows = clip_tables.read_clip_table(table, directory, ["filename"])
        paths |= {directory / row["filename"] for row in rows}
    missing = {path for path in paths if not path.exists()}
    return missing, len(missing) / max(1, len(paths))


def list_archives(name: str, directory: Path, options: Options) -> list[Archive]:
    archives = []
    for row in csv.DictReader(ARCHIVE_INDEX.read_text().splitlines()):
        if row["set"] == name:
            file_name = f"{TAU_DIRECTORIES[name]}.{row['part']}.zip"
            url = f"{options.base_url.rstrip('/')}/records/{ZENODO_RECORDS[name]}/files/{file_name}"
            user_path = find_archive(file_name, [options.archives, options.datasets, directory])
            path = directory / DOWNLOAD_DIRECTORY / f"{file_name}.part"
            archives.append(Archive(file_name, url, int(row["bytes"]), row["md5"], path, user_path))
    return archives


def find_archive(file_name: str, directories: list[Path | None]) -> Path | None:
    """Return the user's copy of an archive. Raise UserError if it is renamed or unpacked alone."""
    stem = file_name.removesuffix(".zip")
    pattern = rf"{re.escape(stem)}\b|{stem.partition('.')[0]} \d"  # macOS unpacks into "SET 2"
    paths = [p for d in directories if d for p in d.glob("TAU*") if re.match(pattern, p.name)]
    for path in paths:
        if path.name.removesuffix("?download=1") == file_name:  # wget keeps the URL's query
            return path
    if paths:
        hint = f"name it {file_name}, unpack all archives into one directory, or move it away"
        raise UserError(f"cannot use {paths[0]}; {hint}")
    return None


def locate_set(name: str, options: Options) -> Path:
    """Return the set's directory. A complete set in --archives is used where it is."""
    directory = options.datasets / TAU_DIRECTORIES[name]
    if options.archives and not directory.exists():
        user_directory = (options.archives / directory.name).resolve()
        if not list_missing_files(name, user_directory)[0]:
            content = str(user_directory).encode(errors="surrogateescape")
            utils.write_atomically(datasets.get_pointer_path(directory), content)
    target = datasets.follow_pointer(directory)
    return target if target.exists() else directory


def download_sets(names: list[str], options: Options) -> list[Path]:
    """Download and unpack what each TAU set lacks, and return their directories."""
    if not options.base_url.startswith(("http://", "https://")):
        raise UserError(f"--base-url must start with http:// or https://, not {options.base_url}")
    directories = {name: locate_set(name, options) for name in names}
    pending: dict[str, list[Archive]] = {}
    audio_bytes = 0.0
    for name, directory in directories.items():
        missing, missing_fraction = list_missing_files(name, directory)
        if missing or (directory / DOWNLOAD_DIRECTORY).exists():
            pending[name] = archives = list_archives(name, directory, options)
            audio_bytes += missing_fraction * UNPACKED_RATIO * sum(a.byte_count for a in archives)
            size = f"{sum(a.byte_count for a in archives if not a.user_path) / GB:.1f} GB"
            log(f"{min(missing, default=directory)} is missing: up to {size} to fetch")
    if pending:
        if options.archives and not any(options.archives.glob("TAU-urban-acoustic-scenes-*")):
            raise UserError(f"--archives={options.archives} has no TAU-*.zip or TAU-*/; correct it")
        log(LICENCE)
        check_space(audio_bytes, sum(pending.values(), []), options.datasets)
    for name, archives in pending.items():
        complete_set(name, directories[name], archives)
    return list(directories.values())


def check_space(audio_bytes: float, archives: list[Archive], directory: Path) -> None:
    """Require space for the missing audio and the largest archive to download."""
    archive_bytes = max((a.byte_count for a in archives if not a.user_path), default=0)
    partial_paths = [a.download_path for a in archives if a.download_path.exists()]
    required_bytes = audio_bytes + archive_bytes - sum(p.stat().st_size for p in partial_paths)
    free_bytes = utils.get_free_bytes(directory)
    if free_bytes < required_bytes:
        raise UserError(
            f"the audio needs {required_bytes / GB:.1f} GB in {directory}, which has"
            f" {free_bytes / GB:.1f} GB free; free some space, name another directory with"
            " --datasets, or download one set at a time"
        )


def complete_set(name: str, directory: Path, archives: list[Archive]) -> None:
    """Unpack one archive after another until no file is missing."""
    (directory / DOWNLOAD_DIRECTORY).mkdir(parents=True, exist_ok=True)
    for archive in archives:
        unpacked_marker = directory / DOWNLOAD_DIRECTORY / archive.name
        if not unpacked_marker.exists() and list_missing_files(name, directory)[0]:
            log(f"{'unpacking' if archive.user_path else 'fetching'} {archive.name}")
            if not archive.user_path:
                download_archive(archive)
            elif utils.hash_file(archive.user_path, "md5") != archive.md5:
                raise UserError(f"{archive.user_path} has the wrong MD5; move it away and retry")
            unpack_archive(archive.user_path or archive.download_path, directory)
            unpacked_marker.touch()
            archive.download_path.unlink(missing_ok=True)
    shutil.rmtree(directory / DOWNLOAD_DIRECTORY)
    if missing := list_missing_files(name, directory)[0]:
        raise UserError(f"{min(missing)} is in no official archive; restore the official tables")


def unpack_archive(path: Path, directory: Path) -> None:
    """Write each member atomically, unless it exists: a table that the user edited is kept."""
    temporary_path = directory / DOWNLOAD_DIRECTORY / os.urandom(4).hex()  # one per process
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")
            parts = name.removeprefix(f"{directory.name}/").split("/")
            if ".." in parts or ":" in name or name.startswith("/"):
                raise UserError(f"{path} would write {name} outside {directory}; do not use it")
            target = directory.joinpath(*parts)
            if not (member.is_dir() or any(map(audio.is_ignored, parts)) or target.exists()):
                with archive.open(member) as source, open(temporary_path, "wb") as file:
                    shutil.copyfileobj(source, file, 2**20)
                target.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.replace(target)


def download_archive(archive: Archive) -> None:
    """Complete and verify the download. Only attempts without progress lengthen the delay."""
    path = archive.download_path
    failure_count = 0
    path.touch()
    for _ in range(MAX_ATTEMPTS):
        initial_size = path.stat().st_size
        retry_after = ""
        try:
            if initial_size < archive.byte_count:
                append_remaining_bytes(archive)
            reason = "the connection broke"
        except (OSError, HTTPException) as error:
            if getattr(error, "errno", None) in utils.DISK_FULL_ERRNOS:
                raise
            reason = str(error)
            is_permanent = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            if isinstance(error, HTTPError):
                retry_after = error.headers.get("Retry-After", "")
                is_permanent = error.code not in (408, 429) and error.code < 500
            if is_permanent:
                raise UserError(f"cannot fetch {archive.url} ({reason}); {MANUAL_HINT}") from None
        if path.stat().st_size >= archive.byte_count:
            if utils.hash_file(path, "md5") == archive.md5:
                return
            path.write_bytes(b"")
            reason = "its MD5 is wrong"
        failure_count = 1 if path.stat().st_size > initial_size else failure_count + 1
        if failure_count > len(RETRY_DELAYS_SECONDS):
            break
        delay = RETRY_DELAYS_SECONDS[failure_count - 1]
        if retry_after.isdigit():
            delay = min(int(retry_after), MAX_RETRY_DELAY_SECONDS)
        log(f"{archive.name}: {reason}; retrying in {delay} s")
        time.sleep(delay)
    raise UserError(f"cannot fetch {archive.url} ({reason}); retry to resume, or {MANUAL_HINT}")


def append_remaining_bytes(archive: Archive) -> None:
    """Make one request for the bytes that archive.download_path lacks."""
    request = urllib.request.Request(archive.url, headers={"User-Agent": USER_AGENT})
    if offset := archive.download_path.stat().st_size:
        request.add_header("Range", f"bytes={offset}-")
    with urllib.request.urlopen(request, timeout=60) as response:
        is_partial = response.status == 206  # any other response starts at offset 0
        first_bytes = response.read(2)
        if not is_partial and first_bytes != b"PK":
            raise URLError("the response is not a zip archive")
        with open(archive.download_path, "ab" if is_partial else "wb") as file:
            file.write(first_bytes)
            total = archive.byte_count // 10**6 + 1
            initial = file.tell() // 10**6
            megabytes = range(initial + 1, total + 1)
            for count in utils.show_progress(megabytes, "downloading", total, "megabyte", initial):
                while file.tell() < count * 10**6:
                    if not file.write(response.read1(10**6)):  # read() loses its data in a reset
                        return
