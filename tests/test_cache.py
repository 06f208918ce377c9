import os
import shutil
import subprocess
import sys
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile as sf
from conftest import (
    AS_TRAINED,
    ROOT,
    SAMPLE_RATE,
    TRAIN_CLIP,
    append_code,
    call_before_rename,
    find_run,
    fit,
    make_tau,
    make_wave,
    posix,
    read_scores,
    read_table,
    replace_constant,
    run,
    run_code,
    simulate_free_bytes,
    wrap_function,
)
from numpy.testing import assert_array_equal

import features
from support import cache, datasets, utils
from support.cli import Options
from support.segments import open_segments
from systems import SYSTEMS

CACHE = Path("cache")


def list_cached_features():
    return sorted(path.name.split("-")[0] for path in CACHE.glob("*.f16"))


def compute_shard(paths, name, size=0):
    """Return a shard without its checksum: float16 segments, then float32 statistics."""
    segments, statistics = [], []
    for path in paths:
        feature = features.extract_feature(
            features.load_audio(path, SAMPLE_RATE), SAMPLE_RATE, name, size
        )
        segments.append(features.cut_segments(feature))
        statistics.append([feature.sum(-1, dtype=np.float64), feature.min(-1), feature.max(-1)])
    return np.concatenate(segments).tobytes() + np.array(statistics, np.float32).tobytes()


def overwrite_bytes(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def create_entry(system):
    dataset = datasets.load_dataset("toy", SYSTEMS[system], Options())
    return cache.CacheEntry(dataset, SYSTEMS[system], CACHE)


def test_shards_hold_each_clip_and_only_a_damaged_one_is_rebuilt(toy, fork):
    replace_constant(fork, r"= 2048\b", "= 5")
    sf.write(toy / TRAIN_CLIP, make_wave("low", 3, 3.0, 32000), 32000)
    fit("3", "--prepare", root=fork)
    truncated, overwritten, *others = shards = sorted(CACHE.glob("*.f16"))
    inodes = [path.stat().st_ino for path in others]
    os.truncate(truncated, 1000)
    overwrite_bytes(overwritten, 40_000, bytes(512))
    fit("3", root=fork)
    assert [path.stat().st_ino for path in others] == inodes
    for shard, paths in zip(
        shards, batched(sorted(toy.glob("audio/*")), 5, strict=False), strict=True
    ):
        assert shard.read_bytes()[:-4] == compute_shard(paths, "sdbd", 31)
    fit("3", "--cache=one_shard", "--runs=one_shard_runs")
    assert_array_equal(read_scores(find_run("3")), read_scores(find_run("3", "one_shard_runs")))


def test_checksum_covers_the_shard_and_is_optional(trained):
    entry = create_entry("1")
    (path,) = CACHE.glob("logmel*.f16")
    content = path.read_bytes()
    for offset in 0, 300_001, len(content) - 5, len(content) - 1:
        overwrite_bytes(path, offset, bytes([content[offset] ^ 1]))
        assert entry.map_shard(0) is None
        path.write_bytes(content)
    swapped = content[2**15 : 2**16] + content[: 2**15] + content[2**16 :]
    for damaged in swapped, bytes(len(content)), content[:-1], content + b"\0", b"":
        path.write_bytes(damaged)
        assert entry.map_shard(0) is None
    path.write_bytes(content[:-4])  # as in format 4
    assert entry.map_shard(0) and not entry.list_missing_shards(entry.key)


def test_damaged_or_missing_shard_without_audio_is_named(trained):
    create_entry("1")  # writes the manifest
    shutil.rmtree("toy")
    (path,) = CACHE.glob("logmel*.f16")
    overwrite_bytes(path, 0, bytes(512))
    fit("1", "--keep-features", error=f"{path.name}.*copy")
    path.unlink()
    fit("1", error=f"{path.name}.*copy")


SEQUENTIAL_OPEN = """
class SequentialFile(io.FileIO):
    seek = truncate = None

    def write(self, content):
        assert self.tell() == os.path.getsize(self.name), "another process has written"
        return super().write(content)

def open(path, mode, open=open):
    return SequentialFile(path, mode) if ".f16." in str(path) else open(path, mode)
"""


def test_shard_is_written_in_sequence_by_one_process(toy, fork):
    append_code(fork / "support/utils.py", SEQUENTIAL_OPEN)
    fit("1", "--prepare", root=fork)


def test_new_audio_with_the_same_name_size_and_mtime_is_extracted(toy):
    fit("1", "--prepare")
    stat = (toy / TRAIN_CLIP).stat()
    sf.write(toy / TRAIN_CLIP, make_wave("high", 99), SAMPLE_RATE)
    os.utime(toy / TRAIN_CLIP, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    fit("1", "--prepare")
    expected = compute_shard(sorted(toy.glob("audio/*")), "logmel")
    assert expected in [path.read_bytes()[:-4] for path in CACHE.glob("*.f16")]


@posix
def test_least_recently_used_feature_is_evicted_and_stays_readable(toy):
    fit("10", "--prepare")
    Path("cache/notes.txt").write_text("the user's file")
    run_code("""
        import glob, os, systems, train
        settings = systems.SYSTEMS["1"]
        segments = train.load_segments("toy", settings)
        expected = next(train.epoch_batches(segments, settings, 0)).segments.clone()
        os.utime(glob.glob("cache/logmel*.f16")[0], (0, 0))
        train.main("--system=R --dataset=toy --prepare --cache-gb=0.0012".split())  # two features
        assert next(train.epoch_batches(segments, settings, 0)).segments.equal(expected)
    """)
    assert list_cached_features() == ["lsmn", "scalogram"] and Path("cache/notes.txt").exists()


@pytest.mark.parametrize("use", ["about to train", "training"])
def test_feature_in_use_is_evicted_last(trained, use):
    segments = open_segments(create_entry("1").dataset, SYSTEMS["1"], Options(device="cpu"))
    os.utime(next(CACHE.glob("logmel*.f16")), (0, 0))
    os.utime(next(CACHE.glob("sdbd*.f16")), (1, 1))
    if use == "training":
        next(segments.read(np.array([[0]])))
    else:
        create_entry("1")  # as the sweep does before it extracts ahead
    fit("10", "--prepare", "--cache-gb=0.0017")
    assert list_cached_features() == ["logmel", "lsmn"]


@posix
def test_job_survives_eviction_of_its_shards(toy, fork):
    replace_constant(fork, r"= 2048\b", "= 8")
    evict = "[path.unlink() for path in __import__('pathlib').Path('cache').glob('*.f16')]"
    fit("1", root=fork, setup=call_before_rename(".f16", evict))
    assert len(list_cached_features()) == 1


def test_features_without_audio_are_never_evicted(toy):
    fit("10", "--prepare")
    shutil.rmtree(toy)
    make_tau(Path("other"), 4)
    for system in "1", "R":
        fit(system, "--cache-gb=1e-9", dataset="other")
    assert list_cached_features() == ["lsmn", "scalogram"]


def test_only_temporary_shards_that_are_being_written_outlive_an_extraction(toy):
    CACHE.mkdir()
    for name in "killed", "live":
        (CACHE / f"{name}.f16.12345678.tmp").touch()
    write = "open('cache/live.f16.12345678.tmp', 'ab', buffering=0).write(b'0')"
    fit("1", "--prepare", setup=call_before_rename(".f16", write))
    assert [path.name for path in CACHE.glob("*.tmp")] == ["live.f16.12345678.tmp"]


def test_extraction_repeats_a_shard_whose_temporary_file_is_deleted(toy):
    delete_once = "os.path.exists('done') or os.mkdir('done') or os.unlink(arguments[0])"
    fit("1", "--prepare", setup=call_before_rename(".f16", delete_once))
    assert list_cached_features() == ["logmel"]
    delete_always = "os.unlink(arguments[0])"
    fit("10", "--prepare", setup=call_before_rename(".f16", delete_always), error="--cache")


def test_mount_without_a_size_is_not_full(toy):
    usage = "shutil.disk_usage('.')._make([0, 0, 0])"
    setup = f"import shutil; shutil.disk_usage = lambda path, usage={usage}: usage"
    fit("1", "--prepare", setup=setup)


def test_too_little_disk_space_is_refused_with_the_required_size(toy):
    fit("1", setup=simulate_free_bytes(1000), error=r"0\.000549 GB")  # 16 x (32768 + 1536) bytes
    assert not list(CACHE.glob("*.f16*"))


def test_prepared_cache_trains_without_audio(toy, expected_scores, monkeypatch):
    no_gpu_query = "import torch; torch.cuda.is_available = None"
    run("tools/sweep.py", "34", "25", "--dataset=toy", "--prepare", setup=no_gpu_query)
    assert list_cached_features() == ["sdbd201"] and not Path("runs").exists()
    shutil.rmtree(toy)
    Path("home").mkdir()
    monkeypatch.chdir("home")
    handout = Path("../cache").rename("handout")
    entries = sorted(handout.iterdir())
    handout.chmod(0o555)
    fit("34", AS_TRAINED, "--cache=handout")  # by the path as it was typed
    assert_array_equal(read_scores(find_run()), expected_scores)
    fit("34", "--cache=handout", "--validate", dataset=toy)  # by the resolved path
    assert [row["stale"] for row in read_table("--dataset=toy")] == ["no", "no"]
    fit("10", "--cache=handout", error="lsmn")
    assert sorted(handout.iterdir()) == entries
    handout.chmod(0o755)


def test_missing_dataset_is_never_guessed():
    fit("1", "--prepare", dataset=make_tau(Path("phoneA/recordings"), 2))
    shutil.rmtree("phoneA")
    for dataset in "phoneB/recordings", "recordings":
        fit("1", dataset=dataset, error="phoneA.recordings")


def test_manifest_survives_partial_restore(toy):
    fit("1", "--prepare")
    clip_table = toy / "evaluation_setup/fold1_train.csv"
    complete_text = clip_table.read_text()
    clip_table.write_text("\n".join(complete_text.splitlines()[:5]))
    fit("1", "--prepare", "--cache-gb=1e-9", error="--cache-gb")  # only reads the dataset
    clip_table.write_text(complete_text)
    shutil.rmtree(toy / "audio")
    fit("10", "--cache-gb=1e-9", dataset=make_tau(Path("other"), 4))
    assert "8 training clips" in fit("1").stderr


def test_prepare_names_the_required_cache_limit(toy):
    arguments = "1 34 --dataset=toy --prepare --cache-gb=0.0015".split()
    run("tools/sweep.py", *arguments, error="--cache-gb[ =]0.002")
    assert not list_cached_features()


def test_worker_count_respects_slurm(toy, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    setup = """
from multiprocessing.process import BaseProcess
BaseProcess.start = lambda self, start=BaseProcess.start: print("new worker") or start(self)
"""
    assert fit("1", "--prepare", setup=setup).stdout.count("new worker") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_start_no_blas_threads():
    """This needs a real process: the launcher's fork server has loaded BLAS with one thread."""
    code = """
import os
from support import extraction
with extraction.start_workers(1) as pool:
    pool.submit(extraction.fingerprint_feature, extraction.Feature(44100, "sdbd", 31)).result()
    print(len(pool.submit(os.listdir, "/proc/self/task").result()))
"""
    environment = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert int(output) == 2  # the main thread and exit_with_parent


def test_log_lines_give_progress_and_remaining_time(monkeypatch, capsys):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(utils, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    for _ in utils.show_progress(range(4), "extracting", 16, "clip", initial=6):
        clock.seconds += 20
    assert capsys.readouterr().err.splitlines() == [
        "extracting: 8 of 16 clips (50%), 02:40 remaining",
        "extracting: 10 of 16 clips (62%), 02:00 remaining",
    ]


def test_extraction_logs_its_progress_over_clips_and_shards(toy):
    fast_clock = "import itertools, time; time.monotonic = itertools.count(step=100).__next__"
    stderr = fit("1", "--prepare", setup=fast_clock).stderr
    assert "extracting: 8 of 16 clips" in stderr and "caching: 1 of 1 shards" in stderr


@pytest.mark.parametrize("feature", ["logmel", "mine"])
def test_feature_patched_outside_features_py_is_refused(toy, feature):
    setup = """
import features
features.FEATURES["mine"] = features.FEATURES["lsmn"]
features.RANGE_DB = 20
"""
    fit("1", f"--feature={feature}", setup=setup, error=r"features\.py")
    assert not list_cached_features()


def test_random_feature_is_refused(toy, fork):
    noisy = "original(args[0] + np.random.default_rng().normal(0, 1e-2, len(args[0])), *args[1:])"
    wrap_function(fork / "features.py", "prepare_clip", noisy)
    fit("1", root=fork, error="logmel")
    assert not list_cached_features()
