"""Running features.py: on a test signal, to fingerprint a feature, and on clips in processes.

Workers import this module, so it must import no method file except features.py.
"""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
lazy import multiprocessing
lazy from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

lazy import numpy as np  # so that initialise_worker runs before BLAS is loaded
lazy import soundfile

from support import snapshots
from support.utils import GB, UserError, get_cpu_count, tune_allocator
lazy import features

type Fingerprint = list[float]  # projections of the test signal's segments

FINGERPRINT_TOLERANCE = 1e-3  # covers another host's rounding
REPEAT_COUNT = 8  # extractions of the test signal, to detect a feature that is sometimes random
WORKER_MEMORY_BYTES = 6 * GB  # for all workers together
PEAK_BYTES_PER_FRAME = 45_000  # of HPSS, the largest feature: 2.7 GB for a 10-minute clip


class Feature(NamedTuple):
    """The arguments of features.prepare_clip that follow the wave."""

    sample_rate: int
    name: str
    size: int

    def __str__(self) -> str:
        return f"'{self.name}' of size {self.size}" if self.size else f"'{self.name}'"


def create_test_signal(sample_rate: int) -> np.ndarray:
    """Return (samples, 2): a 1.5 s chirp that fades by 100 dB, with clicks. Never change it, since
    stored runs and caches contain its fingerprint."""
    t = np.arange(3 * sample_rate // 2) / sample_rate
    wave = np.sin(2 * np.pi * 5000 * t**2) * 10 ** (-t * 10 / 3)
    wave[:: sample_rate // 3] += 0.5
    return wave.astype(np.float32)[:, None] * np.array([1, 0.5], np.float32)


@snapshots.ignore_reads()
def extract_clip(feature: Feature, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the segments and statistics of one audio file."""
    return features.prepare_clip(features.load_audio(path, feature.sample_rate), *feature)


def extract_test_signal(feature: Feature) -> tuple[np.ndarray, np.ndarray]:
    """Return the test signal's segments and statistics. It is read from a file, as clips are."""
    with tempfile.TemporaryDirectory(prefix=".") as directory:  # dot directories are not recorded
        path = Path(directory, "test_signal.wav")
        soundfile.write(path, create_test_signal(feature.sample_rate), feature.sample_rate, "FLOAT")
        return features.prepare_clip(features.load_audio(path, feature.sample_rate), *feature)


def compute_fingerprint(segments: np.ndarray) -> Fingerprint:
    values = segments.ravel().astype(np.float64)
    return [float(np.mean(values * np.cos(k * np.arange(len(values))))) for k in (0, 1e-4, 1e-2)]


def fingerprint_feature(feature: Feature) -> Fingerprint:
    return compute_fingerprint(extract_test_signal(feature)[0])


def is_same_fingerprint(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Compare two fingerprints. A missing one, as in format 1, matches any other."""
    return not (first and second) or np.allclose(first, second, rtol=0, atol=FINGERPRINT_TOLERANCE)


def count_workers(max_frame_count: int) -> int:
    """Return one worker per core, or fewer if clips of `max_frame_count` would exhaust memory."""
    memory_limit = WORKER_MEMORY_BYTES // (max_frame_count * PEAK_BYTES_PER_FRAME)
    return max(1, min(get_cpu_count(), memory_limit))


@contextmanager
def start_workers(worker_count: int) -> Iterator[ProcessPoolExecutor]:
    """Provide a process pool. Threads would not help, because scipy's median holds the GIL."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(worker_count, context, initialise_worker)
    # A spawned process imports __main__, which would rerun a script that has no __main__ guard.
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = sys.modules[__name__]
    try:
        yield pool
    except BrokenProcessPool:
        raise UserError("a worker was killed, perhaps for memory; run the command again") from None
    finally:
        sys.modules["__main__"] = main_module
        pool.shutdown(cancel_futures=True)


def map_in_workers[T](
    pool: ProcessPoolExecutor, function: Callable[..., T], items: Iterable, chunk_size: int = 1
) -> Iterator[T]:
    """Call pool.map with SIGINT blocked. New workers inherit the mask, and so print no traceback
    if Ctrl-C arrives while they start."""
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):  # not on Windows
            stack.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return pool.map(function, items, chunksize=chunk_size, buffersize=8 * get_cpu_count())


def initialise_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    for library in "OMP", "OPENBLAS", "MKL":  # numpy and scipy would each start a thread per core
        os.environ[f"{library}_NUM_THREADS"] = "1"
    tune_allocator()
    snapshots.start_recording()  # before features.py is imported, to see the files that it reads


def inspect_feature(feature: Feature) -> tuple[Fingerprint | None, snapshots.Snapshot]:
    """In a worker, return the feature's fingerprint and the files that it uses, except support/."""
    fingerprint = fingerprint_feature(feature) if feature.name in features.FEATURES else None
    # features.py is named because it is not recorded if pip has installed it.
    files = snapshots.add_recorded_files({"features.py": snapshots.read_entry("features.py")})
    return fingerprint, {k: text for k, text in files.items() if not k.startswith("support/")}


def get_verified_snapshot(
    pool: ProcessPoolExecutor, worker_count: int, feature: Feature
) -> snapshots.Snapshot:
    """Check that new processes compute the same feature as this one, and return its files."""
    expected = fingerprint_feature(feature)
    pending = map_in_workers(pool, inspect_feature, [feature] * worker_count)
    for _ in range(REPEAT_COUNT):
        if not np.array_equal(fingerprint_feature(feature), expected, equal_nan=True):
            raise UserError(
                f"feature {feature} is not repeatable, and would be drawn once, for the test clips"
                " too; move random augmentation to batch_losses in train.py"
            )
    outcomes = list(pending)
    for fingerprint, snapshot in outcomes:
        if changed_files := snapshots.list_changed_files(snapshot, {"feature": feature.name}):
            raise UserError(f"{changed_files[0]} was edited after Python loaded it; start again")
        if not fingerprint or not is_same_fingerprint(fingerprint, expected):
            raise UserError(
                f"feature {feature} is changed from outside features.py, where neither extraction"
                " nor prediction would see it; move that change into features.py"
            )
    return outcomes[0][1]
