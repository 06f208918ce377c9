"""Device and precision selection, with simulated GPUs, and the sweep's work beside a GPU."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import TINY, run

import train
from support import devices, extraction
from support.cli import Options
from support.utils import UserError
from systems import Settings


@pytest.mark.parametrize(
    "error",
    [AssertionError("Torch not compiled with CUDA enabled"), RuntimeError("no kernel image")],
)
def test_unusable_gpu_gives_the_error_and_the_requirements(monkeypatch, capsys, error):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    listing = SimpleNamespace(stdout="GPU 0: Tesla P100 (UUID: GPU-1)\n")
    monkeypatch.setattr(devices.subprocess, "run", Mock(return_value=listing))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=error))
    with pytest.raises(UserError, match=f"{error}.*Turing.*driver 580.*--device cpu"):
        devices.select_training_device(None, is_full_size=False)
    assert devices.select_device(None).type == "cpu" and "Using the CPU" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.select_device(None, allow_fallback=False).type == "cpu"


@pytest.mark.parametrize(
    "name, major_version, expected",
    [("NVIDIA A100", 8, "bf16"), ("Tesla T4", 7, "fp16"), ("GeForce GTX 1660 Ti", 7, "fp32")],
)
def test_automatic_precision(monkeypatch, name, major_version, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major_version, 5))
    assert devices.select_hardware(torch.device("cuda"), "auto", False).precision == expected


def test_resident_segments_equal_streamed_ones(trained):
    segments = train.load_segments("toy", Settings("sdbd", 201, dlds=True), Options(device="cpu"))
    rows = np.array([[7, 0, 3], [1, 1, 6]])
    streamed = list(segments.read(rows))
    segments.gpu_copy = segments.upload_training_segments()
    torch.testing.assert_close(list(segments.read(rows)), streamed, rtol=0, atol=0)


@pytest.mark.parametrize("limit_gb, expected", [(25, True), (0.001, False)])
def test_sweep_on_a_gpu_extracts_the_next_feature_if_it_fits(toy, fork, limit_gb, expected):
    sweep = fork / "tools/sweep.py"
    sweep.write_text(sweep.read_text().replace('device_type == "cuda"', "True"))
    arguments = ["1", "10", "--dataset=toy", f"--cache-gb={limit_gb}", *TINY]
    stderr = run("tools/sweep.py", *arguments, root=fork).stderr
    assert ("extracting 'lsmn'" not in stderr) == expected
    assert list(Path("cache").glob("lsmn*.f16"))


@pytest.mark.parametrize("seconds, expected", [(10, 8), (180, 7), (600, 2)])
def test_longer_clips_get_fewer_workers(monkeypatch, seconds, expected):
    """One HPSS worker peaks at 2.6 GB on ten minutes, and all must fit in 8 GB."""
    monkeypatch.setattr(extraction, "get_cpu_count", lambda: 8)
    assert extraction.count_workers(100 * seconds) == expected
