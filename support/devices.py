"""Selecting the device and the training precision."""

import os
import platform
import re
import subprocess
from typing import NamedTuple

import torch
import torch.nn.functional as F

from support.datasets import TAU_TITLES
from support.utils import UserError, get_exhausted_memory, log, tune_allocator
from systems import Settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NO_TENSOR_CORES_PATTERN = r"GTX 16|\bT\d{3,4}\b|\bMX\d"  # these report compute capability 7.5 too
GPU_REQUIREMENTS = (
    "it needs a Turing GPU (T4, RTX 20) or newer, NVIDIA driver 580 or newer, and a CUDA build of"
    " torch from https://pytorch.org/get-started"
)


class Hardware(NamedTuple):
    device: torch.device
    precision: str
    eager: bool = False  # no compilation

    def autocast(self) -> torch.autocast:
        dtype = DTYPES[self.precision]
        is_mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, dtype, enabled=is_mixed, cache_enabled=False)

    def __str__(self) -> str:
        return f"{get_device_name(self.device)}, {self.precision}"


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"


def has_gpu() -> bool:
    """Return whether torch or the driver lists a GPU that CUDA_VISIBLE_DEVICES does not hide."""
    if torch.cuda.device_count():
        return True
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False
    try:
        process = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except OSError, subprocess.TimeoutExpired:
        return False
    return process.stdout.startswith("GPU ")


def get_gpu_error(device: torch.device) -> str:
    """Run one small convolution on `device`, and return torch's error or ""."""
    try:
        x = torch.ones(1, 1, 4, 4, device=device)
        F.conv2d(x, x).relu().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        if get_exhausted_memory(error):
            raise
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def select_device(requested: str | None, allow_fallback: bool = True) -> torch.device:
    """Return the device that --device names or, by default, a GPU if there is one. If that GPU
    fails, `allow_fallback` selects the CPU in place of raising UserError."""
    if requested != "cpu" and (requested or has_gpu()):
        device = torch.device(requested or "cuda")
        error = get_gpu_error(device)
        if not error:
            torch.cuda.set_device(device.index or 0)
            torch.backends.cudnn.benchmark = True
            return device
        message = f"torch {torch.__version__} cannot use {device} ({error}); {GPU_REQUIREMENTS}"
        if requested or not allow_fallback:
            raise UserError(f"{message}; or add --device cpu")
        log(f"Using the CPU, as {message}.")
    tune_allocator()
    return torch.device("cpu")


def is_full_size(dataset_name: str, settings: Settings) -> bool:
    return dataset_name in TAU_TITLES and settings.width >= 1


def select_training_device(
    requested: str | None, is_full_size: bool, allow_fallback: bool = False
) -> torch.device:
    """Select and log the device. A full-size run uses a CPU only if --device requests it."""
    device = select_device(requested, allow_fallback)
    if device.type == "cpu" and is_full_size and not requested:
        raise UserError(
            "there is no GPU, and on a CPU a full-width network takes a day or more on a TAU set;"
            " try `bash run_all.sh --demo`, --width 0.25 or Colab, or add --device cpu"
        )
    log(f"device: {get_device_name(device)}")
    return device


def select_hardware(device: torch.device, precision: str, eager: bool) -> Hardware:
    """Resolve precision="auto" to what the device supports natively. is_bf16_supported() is of no
    use here, since it includes emulation on a T4."""
    if device.type != "cuda":
        native = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    elif torch.cuda.get_device_capability(device)[0] >= 8:
        native = "bf16"
    else:
        native = "fp32" if re.search(NO_TENSOR_CORES_PATTERN, get_device_name(device)) else "fp16"
        if precision == "bf16":
            raise UserError(f"--precision=bf16 needs an Ampere GPU or newer; use {native}")
    return Hardware(device, native if precision == "auto" else precision, eager)
