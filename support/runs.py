"""The rule for runs: reuse or resume the run with the same key and code, or start a new one.

Concurrent processes need no lock: mkdir assigns directories, and every file is written atomically.
"""

import glob
import io
import os
import platform
import re
import shutil
import subprocess
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
lazy import scipy
lazy import soundfile
lazy import torch

import data
import features
from support import datasets, extraction, records, snapshots, utils
from support.cli import Options
from support.datasets import Dataset
from support.records import Record, Run
from support.utils import UserError, log
from systems import Settings
lazy import models
lazy from support import checkpoints


def describe_dataset(dataset: Dataset) -> Record:
    """Return a record's "dataset" entry, for a dataset with only the run's clips."""
    train = dataset.get_split("train")
    file_rates = {dataset.audio_info[clip.name].sample_rate for clip in train}
    max_sample_count = max(info.sample_count for info in dataset.audio_info.values())
    official_digests = datasets.OFFICIAL_DIGESTS.get(dataset.name, ())
    return {
        "name": dataset.name,
        "root": str(dataset.path),
        "typed": dataset.argument,
        "digest": dataset.digest,
        "official": datasets.hash_clips(dataset.clips) in official_digests,
        "classes": dataset.classes,
        "shift": dataset.domain_field,
        "domains": sorted(set(dataset.get_domains("train"))),
        "rate": dataset.sample_rate,
        "file_rates": [min(file_rates), max(file_rates)] if all(file_rates) else None,
        "clip_frames": features.count_frames(max_sample_count, dataset.sample_rate),
        "train_clips": len(train),
    }


def get_git_commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--git-dir", str(snapshots.ROOT / ".git"), "rev-parse", "HEAD"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    return None


def build_run(system: str, settings: Settings, dataset: Dataset, runs_directory: Path) -> Run:
    """Return the requested run, with its preferred directory. Nothing is written."""
    snapshots.import_method_files()
    values = records.serialise_settings(settings)
    overrides = records.list_overrides(system, values)
    feature = extraction.Feature(dataset.sample_rate, settings.feature, settings.size)
    record = {
        "format": records.FORMAT_VERSION,
        "system": system,
        "settings": values,
        "changes": overrides,
        "script": snapshots.get_script_name(),
        "probe": extraction.fingerprint_feature(feature),
        "code": utils.hash_values(snapshots.take_snapshot()),
        "commit": get_git_commit(),
        "dataset": describe_dataset(dataset.select_clips(settings)),
        "started": utils.get_timestamp(),
        "history": [],
    }
    name = "_".join([system, *(f"{name}={values[name]}" for name in [*overrides, "seed"])])
    name = re.sub(r'[/\\:*?"<>|%\0-\x1f]', lambda match: quote(match[0], ""), name)
    return Run(runs_directory / dataset.name / name, record)


@snapshots.ignore_reads()
def load_earlier_runs(requested: Run) -> list[Run]:
    """Return the same system's runs on any data."""
    runs_directory = requested.directory.parents[1]
    pattern = f"*/{glob.escape(requested.key.system)}_*"
    runs = records.load_runs(runs_directory, pattern)
    for path in runs_directory.glob(f"{pattern}/checkpoint.pt"):
        if not any(path.parent.glob("*.json")):  # in formats 1 and 2 it has the only record
            with suppress(UserError):
                runs.append(Run(path.parent, checkpoints.load_file(path) | {"state": None}))
    return runs


@snapshots.ignore_reads()
def get_difference(run: Run, requested: Run) -> str:
    """Return why `run` cannot be reused or resumed for `requested`, or "". Besides the key and the
    stale reason, this checks what would slow a table down: the fingerprint and model.pt."""
    stored, current = run.key.settings, requested.key.settings
    if names := [name for name in stored | current if stored.get(name) != current.get(name)]:
        return f"its settings differ ({', '.join(names)})"
    if run.key.data != requested.key.data:
        return "its data differs"
    if run.key != requested.key:
        return f"it is system {run.key.system} of {run.key.script}"
    if reason := records.get_stale_reason(run):
        return reason
    if not extraction.is_same_fingerprint(run.record["probe"], requested.record["probe"]):
        return "its feature gave other values"
    if run.is_finished and not zipfile.is_zipfile(run.weights_path):
        return "its model.pt is missing or damaged"
    return ""


def keep_run(stale_runs: list[Run], requested: Run) -> Run:
    """Implement --keep: accept the last stale run as current, if all have the same code."""
    run = stale_runs[-1]
    if not all(records.has_same_code(other, run) for other in stale_runs):
        directories = ", ".join(str(other.directory) for other in stale_runs)
        raise UserError(f"--keep found several code versions: {directories}; move the others away")
    try:
        if not extraction.is_same_fingerprint(run.record["probe"], requested.record["probe"]):
            raise UserError("its feature gave other values")
        with snapshots.ignore_reads():
            contents = checkpoints.load_file(run.weights_path)
        checkpoints.build_network(contents, run.weights_path)
    except (UserError, FileNotFoundError) as error:
        raise UserError(f"--keep cannot accept {run.directory}: {error}") from None
    log(f"kept {run.directory}, although {get_difference(run, requested)}")
    index = len(records.list_kept_directories(run.directory)) + 1
    metadata = {key: requested.record[key] for key in ("settings", "changes")}
    snapshot = snapshots.take_snapshot(run.sources)
    snapshots.save_snapshot(snapshot, run.directory / f"source-kept-{index}", **metadata)
    return records.load_run(run.directory) or run


def open_run(system: str, settings: Settings, dataset: Dataset, options: Options) -> Run:
    """Return the finished run to reuse, or else the run to resume or start, and log what differs.
    Only --keep writes anything."""
    requested = build_run(system, settings, dataset, options.runs)
    earlier_runs = sorted(load_earlier_runs(requested), key=lambda run: run.progress)
    current = None
    stale_runs = []
    for run in earlier_runs:
        if not get_difference(run, requested):
            current = run
        elif run.key == requested.key and run.progress:
            stale_runs.append(run)
    if options.keep and stale_runs and (not current or stale_runs[-1].progress > current.progress):
        current = keep_run(stale_runs, requested)
    if current and current.is_finished:
        return current

    requested.replaces = stale_runs[-1] if options.overwrite and stale_runs else None
    predecessors = stale_runs or [r for r in earlier_runs if r.directory == requested.directory]
    # A run with no checkpoint may be in progress, so --overwrite, which moves it, leaves it alone.
    if current and (current.progress or not requested.replaces):
        requested.directory = current.directory
        requested.has_directory = True
    elif predecessors:
        relation = "to replace" if requested.replaces else "beside"
        reason = get_difference(predecessors[-1], requested)
        if stale_runs and not options.overwrite:
            reason += "; if that cannot matter, stop and add --keep"
        log(f"Training a new run {relation} {predecessors[-1].directory}, as {reason}.")
    return requested


def create_directory(preferred: Path) -> Path:
    """Create and return the first free one of `preferred`, `preferred`_v2 and so on."""
    directory = preferred
    version = 1
    while True:
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            return directory
        version += 1
        directory = Path(f"{preferred}_v{version}")


@contextmanager
def start_run(run: Run) -> Iterator[None]:
    """Create or take over the run's directory. Remove it if the block fails with nothing saved."""
    if not run.has_directory:
        run.directory = create_directory(run.directory)
    try:
        # A resumed run keeps its recorded files, and source/ takes the place of any kept code.
        run.sources = [snapshots.take_snapshot(run.sources)]
        run.save_source()
        records.write_record(run.directory / "started.json", run.record)
        for path in records.list_kept_directories(run.directory):
            shutil.rmtree(path)
        log(f"system {run.key.system} on {run.dataset['name']} -> {run.directory}")
        if run.settings["aux_loss"] == "rce":
            log("RCE has no lower bound, so a negative aux loss is normal")
        with snapshots.ignore_new_files():
            yield
    finally:
        if not any((run.directory / name).exists() for name in ("checkpoint.pt", "run.json")):
            shutil.rmtree(run.directory, ignore_errors=True)
            if run.record["history"]:
                log("No checkpoint was due yet (see --save-every), so this run will start again.")


def save_result(run: Run, model: models.Network, scores: np.ndarray, dataset: Dataset) -> None:
    """Write model.pt, scores.npz and, last, run.json, which marks the run as finished."""
    if not np.isfinite(scores).all():
        raise UserError("the trained model's scores are not finite; lower --lr")
    settings = checkpoints.parse_settings(run.record)
    dataset = dataset.select_clips(settings)
    train, test = dataset.get_split("train"), dataset.get_split("test")
    arrays: dict[str, Any] = {"scores": scores, "labels": dataset.get_labels("test")}
    arrays["seen"] = data.mark_seen(train, test, dataset.domain_field)
    for prefix, clips in ("", test), ("train_", train):
        for field, key in ({"name": "name"} | records.CLIP_KEYS).items():
            arrays[prefix + key] = np.array([getattr(clip, field) for clip in clips], str)
        checksums = [dataset.audio_info[clip.name].checksum for clip in clips]
        arrays[f"{prefix}checksum"] = np.array(checksums, "S16")  # their first 64 bits
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)

    feature = extraction.Feature(dataset.sample_rate, settings.feature, settings.size)
    segments, _ = extraction.extract_test_signal(feature)
    versions = {
        module.__name__: str(module.__version__) for module in (torch, np, scipy, soundfile)
    }
    run.record |= {
        "logits": checkpoints.compute_logits(model.cpu(), settings, segments).tolist(),
        "parameters": models.count_parameters(model),
        "multiply_adds": models.count_multiply_adds(model),
        "code": utils.hash_values(sorted((run.sources[0] | snapshots.recorded_files).items())),
        "versions": {"python": platform.python_version()} | versions,
        "finished": utils.get_timestamp(),
    }
    state = {
        k: tensor for k, tensor in model.state_dict().items() if not k.startswith("auxiliary.")
    }
    checkpoints.save_file(run, {"state": state})
    utils.write_atomically(run.directory / "scores.npz", buffer.getbuffer())
    records.write_record(run.directory / "run.json", run.record)
    for name in "checkpoint.pt", "started.json":
        (run.directory / name).unlink(missing_ok=True)
    utils.delete_abandoned_files(run.directory, "*", timeout_seconds=60)
    if run.replaces:
        replace_run(run.replaces, run)


def replace_run(stale: Run, run: Run) -> None:
    """Implement --overwrite: delete `stale` and move `run` to its directory."""
    # A concurrent process may have put its own result there. So the directory is renamed first,
    # and deleted only if it still holds the stale run.
    with suppress(OSError):
        claimed = stale.directory.rename(f"{stale.directory}_{os.getpid()}")
        occupant = records.load_run(claimed)
        if occupant and occupant.record.get("finished") != stale.record.get("finished"):
            claimed.rename(stale.directory)
        else:
            shutil.rmtree(claimed)
            run.directory = run.directory.rename(stale.directory)
            log(f"replaced {run.directory}")
