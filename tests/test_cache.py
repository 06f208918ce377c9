import os
import re
import shutil
from itertools import batched
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
from conftest import (
    AS_TRAINED,
    SAMPLE_RATE,
    TRAIN_CLIP,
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

CACHE = Path("cache")


def list_cached_features():
    return sorted(path.name.split("-")[0] for path in CACHE.glob("*.f16"))


def compute_shard(paths, name, size=0):
    """Return a shard's bytes: its clips' float16 segments, then their float32 statistics."""
    segments, statistics = [], []
    for path in paths:
        feature = features.extract_feature(
            features.load_audio(path, SAMPLE_RATE), SAMPLE_RATE, name, size
        )
        segments.append(features.cut_segments(feature))
        statistics.append([feature.sum(-1, dtype=np.float64), feature.min(-1), feature.max(-1)])
    return np.concatenate(segments).tobytes() + np.array(statistics, np.float32).tobytes()


def test_shards_hold_each_clip_and_only_a_damaged_one_is_rebuilt(toy, fork):
    replace_constant(fork, r"= 2048\b", "= 5")
    sf.write(toy / TRAIN_CLIP, make_wave("low", 3, 3.0, 32000), 32000)
    fit("3", "--prepare", root=fork)
    damaged, *others = shards = sorted(CACHE.glob("*.f16"))
    inodes = [path.stat().st_ino for path in others]
    os.truncate(damaged, 1000)
    fit("3", root=fork)
    assert [path.stat().st_ino for path in others] == inodes
    for shard, paths in zip(
        shards, batched(sorted(toy.glob("audio/*")), 5, strict=False), strict=True
    ):
        assert shard.read_bytes() == compute_shard(paths, "sdbd", 31)
    fit("3", "--cache=one_shard", "--runs=one_shard_runs")
    assert_array_equal(read_scores(find_run("3")), read_scores(find_run("3", "one_shard_runs")))


def test_new_audio_with_the_same_name_size_and_mtime_is_extracted(toy):
    fit("1", "--prepare")
    stat = (toy / TRAIN_CLIP).stat()
    sf.write(toy / TRAIN_CLIP, make_wave("high", 99), SAMPLE_RATE)
    os.utime(toy / TRAIN_CLIP, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    fit("1", "--prepare")
    expected = compute_shard(sorted(toy.glob("audio/*")), "logmel")
    assert expected in [path.read_bytes() for path in CACHE.glob("*.f16")]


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


def test_features_without_audio_are_never_evicted(toy):
    fit("10", "--prepare")
    shutil.rmtree(toy)
    make_tau(Path("other"), 4)
    for system in "1", "R":
        fit(system, "--cache-gb=1e-9", dataset="other")
    assert list_cached_features() == ["lsmn", "scalogram"]


def test_only_old_temporary_files_are_deleted(toy):
    CACHE.mkdir()
    for name in "old", "new":
        (CACHE / f"{name}.f16.12345678.tmp").touch()
    os.utime(next(CACHE.glob("old*")), (0, 0))
    fit("1", "--prepare")
    assert [path.name[:3] for path in CACHE.glob("*.tmp")] == ["new"]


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


def test_long_task_logs_its_progress_without_a_terminal(toy):
    fast_clock = "import itertools, time; time.monotonic = itertools.count(step=100).__next__"
    assert re.search(r"extracting.*\b8\b.*\b16\b", fit("1", "--prepare", setup=fast_clock).stderr)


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
