"""Time our code beside the usual ways of doing the same work, and print the ratios.

python tools/benchmark.py [features step epoch extraction predict evaluate]

Each measurement has a fresh process, so none inherits another's allocator or compiled kernels.
"""

import contextlib
import importlib.util
import io
import itertools
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np
import peers
import soundfile as sf
import torch
from demo_data import SAMPLE_RATE, SCENES, generate_scene

import features
import models
import train
from support import cache, cli, compiler, datasets, devices, runs
from support.segments import Segments
from support.utils import UserError, get_cpu_count, log, run_script, tune_allocator
from systems import PAPER, SYSTEMS, Settings

HAS_CUDA = torch.cuda.is_available()
# The number of training clips, the number of test clips and the sample rate of each TAU set.
TAU_SIZES = {"device": (13962, 2968, 44100), "city": (7250, 7150, 48000)}


class Measurement(NamedTuple):
    task: str
    seconds: float
    reference: str
    reference_seconds: float


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call_quietly, function, *arguments).result()


def call_quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Discard stderr, except the lines that report a slower code path."""
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        value = function(*arguments)
    for line in messages.getvalue().splitlines():
        if "--eager" in line or "stream" in line:
            print(line, file=sys.stderr)
    return value


def time_function(
    function: Callable[[], object], call_count: int = 1, round_count: int = 5, warm_up: int = 1
) -> float:
    """Return the seconds per call: the median of `round_count` rounds, after `warm_up` calls."""
    durations = []
    for count in [warm_up] + [call_count] * round_count:
        start_time = time.perf_counter()
        for _ in range(count):
            function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(durations[1:])


def time_script(name: str, *arguments: str) -> float:
    command = [sys.executable, str(ROOT / name), *arguments]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    return time_function(run, round_count=3, warm_up=0)


def write_recording(path: Path, seconds: int, sample_rate: int = SAMPLE_RATE) -> Path:
    """Write synthetic scenes to `path`; `seconds` is a multiple of 10."""
    rng = np.random.default_rng(list(path.name.encode()))
    wave = np.concatenate([generate_scene(scene, np.zeros(8), rng) for scene in SCENES])
    with sf.SoundFile(path, "w", sample_rate, 1, "PCM_24") as file:
        for _ in range(seconds // 10):
            file.write(np.roll(wave, rng.integers(len(wave)))[: 10 * sample_rate])
    return path


def write_linked_dataset(
    root: Path, train_count: int, test_count: int = 10, sample_rate: int = SAMPLE_RATE
) -> str:
    """Write TAU's layout, in which the clips of each split are hard links to one recording."""
    (root / "evaluation_setup").mkdir(parents=True)
    (root / "audio").mkdir()
    header = "filename\tscene_label\n"
    all_lines = []
    for split, city, count in ("train", "vienna", train_count), ("evaluate", "lisbon", test_count):
        source = write_recording(root / f"{split}.wav", 10, sample_rate)
        lines = []
        for i in range(count):
            name = f"audio/s{i % 10}-{city}-{i // 30}-{i}-a.wav"
            os.link(source, root / name)
            lines.append(f"{name}\ts{i % 10}\n")
        (root / f"evaluation_setup/fold1_{split}.csv").write_text(header + "".join(lines))
        all_lines += lines
    (root / "meta.csv").write_text(header + "".join(all_lines))
    return str(root)


def create_options(directory: Path) -> cli.Options:
    return cli.Options(directory, directory / "cache", directory / "runs")


def write_untrained_run(
    directory: Path, dataset: datasets.Dataset, system: str, width: float
) -> Path:
    settings = cli.build_settings(system, {"width": width})
    run = runs.build_run(system, settings, dataset, directory / "runs", "train.py")
    component_count = cache.CacheEntry(dataset, settings, directory).segment_shape[0]
    model = models.build(settings, component_count - settings.dlds, 10)
    scores = np.random.default_rng(0).random((len(dataset.get_split("test")), 10), np.float32)
    with contextlib.redirect_stderr(io.StringIO()), runs.start_run(run):
        runs.save_result(run, model, scores, dataset)
    return run.directory


def time_features(path: Path, name: str) -> float:
    def extract() -> None:
        features.extract_feature(features.load_audio(path, SAMPLE_RATE), SAMPLE_RATE, name, 201)

    tune_allocator()  # as a worker does
    return time_function(extract, call_count=10)


def time_peer_features(path: Path, method: str) -> float:
    return time_function(lambda: peers.extract_librosa_features(path, method), round_count=3)


def measure_features(directory: Path) -> Iterator[Measurement]:
    if not importlib.util.find_spec("librosa"):
        return log("The part `features` is skipped, as it needs librosa; see docs/speed.md.")
    path = write_recording(directory / "clip.wav", 10)
    with patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
        for name, methods in ("sdbd", ["2-D medfilt", "medfilt by rows"]), ("hpss", ["hpss"]):
            task = f"10 s file to {name.upper()} 201, one core"
            seconds = call_in_new_process(time_features, path, name)
            for method in methods:
                peer_seconds = call_in_new_process(time_peer_features, path, method)
                yield Measurement(task, seconds, f"librosa, {method}", peer_seconds)


def time_epoch(
    directory: Path, dataset: str, system: str, precision: str, reuse_batch: bool
) -> float:
    """Return the median epoch of train.fit, compiled as in a long run, without the first. With
    `reuse_batch`, every step gets the same batch, which leaves out the cost of reading data."""
    settings = replace(SYSTEMS[system], precision=precision, epochs=7)
    segments = train.load_segments(dataset, settings, create_options(directory))
    start_times = []
    epoch_batches = train.epoch_batches
    first_batch = next(epoch_batches(segments, settings, 0))

    def start_epoch(segments: Segments, settings: Settings, epoch: int) -> Iterator[train.Batch]:
        start_times.append(time.perf_counter())
        if reuse_batch:
            return itertools.repeat(first_batch, train.count_epoch_steps(segments, settings))
        return epoch_batches(segments, settings, epoch)

    with (
        patch.object(compiler, "MIN_STEP_COUNT", 0),
        patch.multiple(train, epoch_batches=start_epoch, SHORT_RUN_STEPS=0),
    ):
        train.fit(settings, segments)
    return float(np.median(np.diff(start_times)[1:]))


def time_peer_step(create_step: Callable[..., Any], inputs: int, use_allocator: bool) -> float:
    torch.backends.cudnn.benchmark = True
    if use_allocator:
        tune_allocator()
    step = create_step(inputs, inputs > 1, "cuda" if HAS_CUDA else "cpu")
    return time_function(step, call_count=100 if HAS_CUDA else 2, warm_up=20 if HAS_CUDA else 3)


def measure_step(directory: Path) -> Iterator[Measurement]:
    step_count = 300 if HAS_CUDA else 2
    dataset = write_linked_dataset(directory / "data", step_count * 100 // 8)
    references = [("plain float32", peers.build_plain_step, False)]
    if not HAS_CUDA:
        references.append(("the same with our malloc setting", peers.build_plain_step, True))
    elif torch.cuda.get_device_capability()[0] >= 8:
        references.append(("best stock PyTorch", peers.build_stock_step, False))
    time_ours = partial(call_in_new_process, time_epoch, directory, dataset)
    fp32_seconds = time_ours("34", "fp32", True) / step_count
    for system, inputs in ("34", 2), ("1", 1), ("E", 3):
        seconds = time_ours(system, "auto", True) / step_count
        for name, create_step, use_allocator in references:
            peer_seconds = call_in_new_process(time_peer_step, create_step, inputs, use_allocator)
            yield Measurement(f"training step, system {system}", seconds, name, peer_seconds)
            if system == "34":  # as on hardware without bf16
                yield Measurement(
                    "the same with --precision fp32", fp32_seconds, name, peer_seconds
                )


def measure_epoch(directory: Path) -> Iterator[Measurement]:
    clip_count = TAU_SIZES["device"][0] if HAS_CUDA else 250
    dataset = write_linked_dataset(directory / "data", clip_count)
    time_ours = partial(call_in_new_process, time_epoch, directory, dataset, "34", "auto")
    reference = f"{clip_count * 8 // Settings().batch_size} steps alone"
    yield Measurement("whole epoch, system 34", time_ours(False), reference, time_ours(True))


def time_extraction(directory: Path, clip_count: int, worker_count: int) -> float:
    settings = SYSTEMS["5"]
    options = create_options(directory)
    argument = write_linked_dataset(directory / "data", clip_count)
    dataset = datasets.load_dataset(argument, settings, options)
    entry = cache.CacheEntry(dataset, settings, options.cache)
    with patch("support.extraction.get_cpu_count", lambda: worker_count):
        return time_function(lambda: cache.prepare_entry(entry, options), round_count=1, warm_up=0)


def measure_extraction(directory: Path) -> Iterator[Measurement]:
    cpu_count = get_cpu_count()
    clip_count = 1000 * get_cpu_count()
    seconds = call_in_new_process(time_extraction, directory / "all", clip_count, cpu_count)
    serial = call_in_new_process(time_extraction, directory / "serial", clip_count, 1)
    tenth = call_in_new_process(time_extraction, directory / "tenth", clip_count // 10, cpu_count)
    yield Measurement(f"extract {clip_count} clips, {cpu_count} cores", seconds, "one core", serial)
    task = f"extract {clip_count // 10} clips, {cpu_count} cores"
    yield Measurement(task, tenth, f"{clip_count} clips", seconds)


def measure_predict(directory: Path) -> Iterator[Measurement]:
    def time_prediction(system: str, path: Path) -> float:
        return time_script("predict.py", f"--model={run_directories[system]}", str(path))

    argument = write_linked_dataset(directory / "data", 10)
    dataset = datasets.load_dataset(argument, Settings(), create_options(directory))
    run_directories = {s: write_untrained_run(directory, dataset, s, 1.0) for s in ("34", "1", "9")}
    path = write_recording(directory / "short.wav", 600)
    durations = {system: time_prediction(system, path) for system in run_directories}
    for system, seconds in durations.items():
        yield Measurement(f"predict.py on 10 min, system {system}", seconds, "real time", 600)
    long_seconds = time_prediction("34", write_recording(directory / "long.wav", 6000))
    yield Measurement("predict.py on 10 min, system 34", durations["34"], "100 min", long_seconds)


def measure_evaluate(directory: Path) -> Iterator[Measurement]:
    for name, sizes in TAU_SIZES.items():
        write_linked_dataset(directory / datasets.TAU_DIRECTORIES[name], *sizes)
        dataset = datasets.load_dataset(name, Settings(), create_options(directory))
        for system in PAPER:
            write_untrained_run(directory, dataset, system, width=0.02)
    seconds = time_script("evaluate.py", f"--runs={directory / 'runs'}")
    yield Measurement("evaluate.py on 68 runs", seconds, "one second", 1)


PARTS = {
    "features": measure_features,
    "step": measure_step,
    "epoch": measure_epoch,
    "extraction": measure_extraction,
    "predict": measure_predict,
    "evaluate": measure_evaluate,
}


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parts = parser.parse_args().parts or list(PARTS)
    if not set(parts) <= set(PARTS):
        raise UserError(f"the parts are {', '.join(PARTS)}, not {' '.join(parts)}")
    cpu_name = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        cpu_name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    hardware = devices.select_hardware(torch.device("cuda" if HAS_CUDA else "cpu"), "auto", False)
    print(f"{cpu_name}, {get_cpu_count()} cores; torch {torch.__version__}; training on {hardware}")
    print(f"{'Task':42}{'Ours (s)':>9}  {'Reference':33}{'Its (s)':>9}{'Its / ours':>12}")
    for part in parts:
        with tempfile.TemporaryDirectory() as directory:
            for task, ours, reference, theirs in PARTS[part](Path(directory)):
                print(f"{task:42}{ours:9.4g}  {reference:33}{theirs:9.4g}{theirs / ours:12.2f}")


if __name__ == "__main__":
    run_script(main)
