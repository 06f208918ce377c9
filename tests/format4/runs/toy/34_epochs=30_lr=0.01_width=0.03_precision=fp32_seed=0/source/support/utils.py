"""Errors, progress output, atomic writes, hashes and host properties."""

import ctypes
import errno
import hashlib
import io
import os
import platform
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

lazy from tqdm import tqdm

GB = 10**9
PROGRESS_INTERVAL_SECONDS = 30  # between progress lines when stderr is not a terminal
INTERRUPTED_STATUS = 130  # the exit status after Ctrl-C
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
MAX_POOL_SIZE = 61  # ProcessPoolExecutor's limit on Windows


class UserError(Exception):
    """An error that the user can fix. run_script prints its message without a traceback."""


def run_script(main: Callable[[], object]) -> None:
    """Call `main`, and turn each expected error into one line and a non-zero exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        main()
    except KeyboardInterrupt:
        log("Interrupted. The same command resumes from what was last saved.")
        sys.exit(INTERRUPTED_STATUS)
    except BrokenPipeError:  # the reader of stdout, such as `head`, has exited
        os._exit(1)
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            sys.exit("error: the disk is full; free some space and run the same command again")
        reason = f"cannot use {error.filename} ({error.strerror})" if error.filename else error
        sys.exit(f"error: {reason}; check the path and its permissions")
    except (MemoryError, RuntimeError) as error:
        memory_type = get_exhausted_memory(error)
        if not memory_type:
            raise
        sys.exit(
            f"error: the {memory_type} ran out of memory; stop its other processes, or train with"
            " a lower --batch-size or --width"
        )


def get_exhausted_memory(error: Exception) -> str:
    """Return "host" or "GPU" if `error` reports a failed allocation, and otherwise ""."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "host"
    if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
        return "GPU"
    return ""


def log(message: str) -> None:
    tqdm.write(message, file=sys.stderr, nolock=True)  # prints above an active progress bar


def show_progress[T](
    items: Iterable[T], title: str, total: int, unit: str, initial: int = 0
) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal and periodic log lines elsewhere."""
    if sys.stderr.isatty():
        yield from tqdm(items, title, total, leave=False, unit=unit, initial=initial)
        return
    last_log_time = time.monotonic()
    for count, item in enumerate(items, initial + 1):
        yield item
        if time.monotonic() - last_log_time >= PROGRESS_INTERVAL_SECONDS:
            log(f"{title}: {count} of {total} {unit}s ({count / total:.0%})")
            last_log_time = time.monotonic()


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with open_atomically(path) as file:
        file.write(content)


def delete_abandoned_files(directory: Path, pattern: str, timeout_seconds: float) -> None:
    """Delete the temporary files that open_atomically created for names matching `pattern`, if
    they have not been modified for `timeout_seconds`: their writer was killed."""
    for path in directory.glob(f"{pattern}.*.tmp"):
        with suppress(OSError):  # a concurrent process may have deleted it
            if time.time() - path.stat().st_mtime > timeout_seconds:
                path.unlink()


@contextmanager
def allow_read_only() -> Iterator[None]:
    """Suppress the error from an optional write to a read-only directory."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


def hash_values(*values: object) -> str:
    """Return a 16-digit digest. Stored runs and caches contain these, so it must never change."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def fold_case(text: str) -> str:
    """Return a key that ignores letter case and the Unicode encoding of accents."""
    return unicodedata.normalize("NFC", text).casefold()


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat()


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, which Slurm can restrict."""
    cpu_count = min(os.process_cpu_count() or 1, MAX_POOL_SIZE)
    return min(cpu_count, int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count))


def tune_allocator() -> None:
    """Make glibc keep freed blocks. Page faults otherwise take up to half of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(parameter, 2**30)
