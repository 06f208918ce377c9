"""The main job in real processes, which see the GPU. The same test runs on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import TINY, edit, find_run, insert_before, list_clips, read_record, read_scores
from launcher import get_environment
from numpy.testing import assert_allclose

KILL_ONCE = """if settings.feature == "sdbd" and epoch == 10 and not Path("killed").exists():
    Path("killed").mkdir()
    __import__("os").kill(__import__("os").getpid(), 9)"""
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


def run_process(script, *arguments):
    environment = get_environment() | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    }
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_sweep_compiles_resumes_and_predicts(toy, fork, device):
    edit(fork / "support/compiler.py", "MIN_STEP_COUNT = 5000", "MIN_STEP_COUNT = 0")
    insert_before(fork / "train.py", "batches = epoch_batches(", KILL_ONCE)
    options = ["--dataset=toy", *TINY, "--epochs=20", "--save-every=0", f"--device={device}"]
    killed = run_process(fork / "tools/sweep.py", "1", "34", *options)
    assert "failed: system 34 on toy;" in killed.stderr, killed.stderr
    resumed = run_process(fork / "tools/sweep.py", "1", "34", *options)
    assert resumed.returncode == 0 and "resuming after epoch 10" in resumed.stderr, resumed.stderr
    stderr = killed.stderr + resumed.stderr
    assert stderr.count("compiled in") == (3 if device == "cuda" else 0), stderr
    assert "warning:" not in stderr and "stream from disk" not in stderr, stderr
    assert len(list(Path("runs/toy").iterdir())) == 2

    history = read_record(find_run())["history"]
    assert [entry["epoch"] for entry in history] == list(range(1, 21))
    assert history[-1]["hardware"].startswith("CPU") == (device == "cpu")
    for system in "1", "34":  # the first two clips of each class are from the seen device
        assert read_scores(find_run(system)).argmax(axis=1)[[0, 1, 4, 5]].tolist() == [0, 0, 1, 1]
    for prediction_device in {"cpu", device}:
        arguments = ["--system=34", f"--device={prediction_device}", *list_clips(toy, "test")]
        lines = run_process(fork / "predict.py", *arguments).stdout.splitlines()[1:]
        scores = [float(line.split("\t")[2]) for line in lines]
        assert_allclose(scores, read_scores(find_run()).max(axis=1), atol=5e-3)
