"""Downloading and unpacking the TAU sets, from Zenodo or from archives that the user has."""

import csv
import shutil
import ssl
import time
import urllib.request
import zipfile
from contextlib import suppress
from functools import partial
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
    for table in {directory / n for n in [*REQUIRED_TABLES[name], "meta.csv"]}:
        if table.exists():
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
            copies = [d / file_name for d in (options.archives, options.datasets, directory) if d]
            user_path = next((path for path in copies if path.is_file()), None)
            path = directory / DOWNLOAD_DIRECTORY / f"{file_name}.part"
            archives.append(Archive(file_name, url, int(row["bytes"]), row["md5"], path, user_path))
    return archives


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
    required_bytes = 0.0
    for name, directory in directories.items():
        missing, missing_fraction = list_missing_files(name, directory)
        if missing or (directory / DOWNLOAD_DIRECTORY).exists():
            pending[name] = archives = list_archives(name, directory, options)
            check_archives_option(options.archives, archives)
            required_bytes += (
                missing_fraction * UNPACKED_RATIO * sum(a.byte_count for a in archives)
            )
            download_gb = sum(a.byte_count for a in archives if not a.user_path) / GB
            log(
                f"{min(missing, default=directory)} is missing: up to {download_gb:.1f} GB to fetch"
            )
    if pending:
        log(LICENCE)
        check_space(required_bytes, sum(pending.values(), []), options.datasets)
    for name, archives in pending.items():
        complete_set(name, directories[name], archives)
    return list(directories.values())


def check_archives_option(directory: Path | None, archives: list[Archive]) -> None:
    """Raise UserError if --archives has no TAU archive or set, or archives unpacked one by one."""
    if not directory:
        return
    names = [*TAU_DIRECTORIES.values(), *(f"{name}.*.zip" for name in TAU_DIRECTORIES.values())]
    is_unpacked_separately = any(
        not archive.user_path and (directory / archive.name.removesuffix(".zip")).is_dir()
        for archive in archives
    )
    if is_unpacked_separately or not any(any(directory.glob(name)) for name in names):
        set_name = archives[0].name.partition(".")[0]
        raise UserError(
            f"found no archive or set to use in --archives={directory}; expected {set_name}.*.zip,"
            f" or all of them unpacked into one directory, as {set_name}/audio/"
        )


def check_space(audio_bytes: float, archives: list[Archive], directory: Path) -> None:
    """Require space for the missing audio and the largest archive to download."""
    required_bytes = audio_bytes + max(
        (a.byte_count for a in archives if not a.user_path), default=0
    )
    for archive in archives:
        if archive.download_path.exists():
            required_bytes -= archive.download_path.stat().st_size
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise UserError(
            f"the audio needs {required_bytes / GB:.1f} GB in {directory}, which has"
            f" {free_bytes / GB:.1f} GB free; free some space, name another directory with"
            " --datasets, or download one set at a time"
        )


def complete_set(name: str, directory: Path, archives: list[Archive]) -> None:
    """Unpack one archive after another until no file is missing."""
    (directory / DOWNLOAD_DIRECTORY).mkdir(parents=True, exist_ok=True)
    missing, _ = list_missing_files(name, directory)
    for archive in archives:
        unpacked_marker = directory / DOWNLOAD_DIRECTORY / archive.name
        if missing and not unpacked_marker.exists():
            log(f"{'unpacking' if archive.user_path else 'fetching'} {archive.name}")
            if not archive.user_path:
                download_archive(archive)
            elif utils.hash_file(archive.user_path, "md5") != archive.md5:
                raise UserError(f"{archive.user_path} has the wrong MD5; move it away and retry")
            unpack_archive(archive.user_path or archive.download_path, directory)
            unpacked_marker.touch()
            archive.download_path.unlink(missing_ok=True)
            missing, _ = list_missing_files(name, directory)
    shutil.rmtree(directory / DOWNLOAD_DIRECTORY)
    if missing:
        raise UserError(f"{min(missing)} is in no official archive; restore the official tables")


def unpack_archive(path: Path, directory: Path) -> None:
    """Write each member atomically, unless it exists: a table that the user edited is kept."""
    temporary_path = directory / DOWNLOAD_DIRECTORY / "member"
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
    path, failure_count = archive.download_path, 0
    path.touch()
    for _ in range(MAX_ATTEMPTS):
        initial_size, retry_after = path.stat().st_size, ""
        try:
            if initial_size < archive.byte_count:
                append_remaining_bytes(archive)
            reason = "the connection broke"
        except HTTPError as error:
            reason = f"the server answered {error.code}"
            retry_after = error.headers.get("Retry-After", "")
            if error.code != 429 and error.code < 500:
                raise UserError(f"cannot fetch {archive.url} ({reason}); {MANUAL_HINT}") from None
        except (OSError, HTTPException) as error:
            reason = str(error)
            if getattr(error, "errno", None) in utils.DISK_FULL_ERRNOS:
                raise
            if isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
                raise UserError(f"cannot trust {archive.url} ({reason}); {MANUAL_HINT}") from None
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
    raise UserError(f"cannot fetch {archive.url} ({reason}); the same command resumes later")


def append_remaining_bytes(archive: Archive) -> None:
    """Make one request for the bytes that archive.download_path lacks."""
    offset, headers = archive.download_path.stat().st_size, {"User-Agent": USER_AGENT}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    request = urllib.request.Request(archive.url, headers=headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        is_partial = response.status == 206  # any other response starts at offset 0
        first_bytes = response.read(2)
        is_html = response.headers.get_content_type() == "text/html"
        if is_html or not (is_partial or first_bytes == b"PK"):
            raise URLError("the response is not a zip archive")
        with open(archive.download_path, "ab" if is_partial else "wb") as file:
            file.write(first_bytes)
            blocks = iter(partial(response.read, 10**6), b"")
            total, initial = archive.byte_count // 10**6 + 1, file.tell() // 10**6
            for block in utils.show_progress(blocks, "downloading", total, "megabyte", initial):
                file.write(block)
                if file.tell() > archive.byte_count:
                    break
