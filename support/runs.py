"""The rule for runs: resume the run with the same key and code, or start a new one. Only the sweep
and --keep reuse a finished run.

Concurrent processes need no lock: mkdir assigns directories, and every file is written atomically.
"""

import glob
import io
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
lazy import scipy
lazy import soundfile
lazy import torch

import data
import features
from support import datasets, extraction, records, snapshots, utils
from support.cli import Options
from support.datasets import Dataset
from support.records import Record, Run, Stage
from support.utils import UserError, log
from systems import Settings
lazy import models
lazy from support import model_files

MAX_VALUE_LENGTH = 32  # of a setting in a directory's name
EPOCH_LINE = "epoch {epoch:3d}  lr {lr:.2e}  loss {loss:.4f}  aux {aux_loss:9.4f}  {seconds:6.1f} s"
EPOCH_FIELDS = {"epoch", "lr", "loss", "aux_loss", "seconds"}


def describe_dataset(dataset: Dataset, settings: Settings) -> Record:
    """Return a record's "dataset" entry. Runs on subsets of one dataset share its base digest."""
    base = dataset.select_clips(Settings(validate=settings.validate, all_clips=settings.all_clips))
    subset = dataset.select_clips(settings)
    if subset.clips != dataset.select_clips(settings).clips:
        raise UserError("select_run_clips is not repeatable; seed its generator with settings.seed")
    train = subset.get_split("train")
    file_rates = {subset.audio_info[clip.name].sample_rate for clip in train}
    max_sample_count = max(info.sample_count for info in subset.audio_info.values())
    official_digests = datasets.OFFICIAL_DIGESTS.get(subset.name, ())
    return {
        "name": subset.name,
        "root": str(subset.path),
        "typed": subset.argument,
        "digest": subset.digest,
        "base_digest": base.digest,
        "official": datasets.hash_clips(subset.clips) in official_digests,
        "classes": subset.classes,
        "shift": subset.domain_field,
        "domains": sorted(set(subset.get_domains("train"))),
        "rate": subset.sample_rate,
        "file_rates": [min(file_rates), max(file_rates)] if all(file_rates) else None,
        "clip_frames": features.count_frames(max_sample_count, subset.sample_rate),
        "train_clips": len(train),
    }


def get_git_commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--git-dir", str(snapshots.ROOT / ".git"), "rev-parse", "HEAD"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    return None


def format_value(value: object) -> str:
    """Return a setting's value for a directory name. A long one becomes its end and a hash."""
    text = re.sub(r'[/\\:*?"<>|%\0-\x1f]', "-", str(value))
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[-16:]}-{utils.hash_values(value)[:6]}"


def build_run(
    system: str, settings: Settings, dataset: Dataset, runs_directory: Path, script: str = ""
) -> Run:
    """Return the requested run of `script`, or of the running one. Nothing is written."""
    script = script or snapshots.get_script_name()
    snapshots.import_method_files()
    values = records.serialise_settings(settings)
    overrides = records.list_overrides(system, values)
    feature = extraction.Feature(dataset.sample_rate, settings.feature, settings.size)
    record = {
        "format": records.FORMAT_VERSION,
        "system": system,
        "settings": values,
        "changes": overrides,
        "script": script,
        "arguments": None if script == "train.py" else utils.hash_values(sys.argv[1:]),
        "probe": extraction.fingerprint_feature(feature),
        "code": utils.hash_values(snapshots.take_snapshot()),
        "commit": get_git_commit(),
        "dataset": describe_dataset(dataset, settings),
        "started": utils.get_timestamp(),
        "history": [],
    }
    parts = [f"{name}={format_value(values[name])}" for name in [*overrides, "seed"]]
    return Run(runs_directory / dataset.name / "_".join([format_value(system), *parts]), record)


@snapshots.ignore_reads()
def load_earlier_runs(requested: Run) -> list[Run]:
    """Return the same system's runs on any data, by stage and then by date."""
    runs_directory = requested.directory.parents[1]
    pattern = f"*/{glob.escape(format_value(requested.key.system))}_*"
    runs = records.load_runs(runs_directory, pattern)
    for path in runs_directory.glob(f"{pattern}/checkpoint.pt"):
        if not any(path.parent.glob("*.json")):  # in formats 1 and 2 it has the only record
            with suppress(UserError):
                runs.append(Run(path.parent, model_files.load_file(path) | {"state": None}))
    return sorted(runs, key=lambda run: run.stage)


@snapshots.ignore_reads()
def get_mismatch_reason(run: Run, requested: Run) -> str:
    """Return why `run` cannot be reused or resumed for `requested`, or "". Besides the key and the
    stale reason, this checks what would slow a table down: the fingerprint and model.pt."""
    if run.key != requested.key:
        fields = [f for f in run.key._fields if getattr(run.key, f) != getattr(requested.key, f)]
        return f"it differs in its {' and '.join(fields)}"
    if reason := records.get_stale_reason(run):
        return reason
    if not run.is_finished and run.record["arguments"] != requested.record["arguments"]:
        return f"{run.key.script} had other arguments"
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
            contents = model_files.load_file(run.weights_path)
        model_files.build_network(contents, run.weights_path)
    except (UserError, FileNotFoundError) as error:
        raise UserError(f"--keep cannot accept {run.directory}: {error}") from None
    log(f"kept {run.directory}, although {get_mismatch_reason(run, requested)}")
    index = len(records.list_kept_directories(run.directory)) + 1
    metadata = {key: requested.record[key] for key in ("settings", "changes")}
    snapshot = snapshots.take_snapshot(run.sources)
    snapshots.save_snapshot(snapshot, run.directory / f"source-kept-{index}", **metadata)
    return records.load_run(run.directory) or run


def can_resume(system: str, settings: Settings, dataset_argument: str, options: Options) -> bool:
    with suppress(UserError):  # training on that dataset reports the error
        dataset = datasets.load_dataset(dataset_argument, settings, options)
        requested = build_run(system, settings, dataset, options.runs)
        runs = [run for run in load_earlier_runs(requested) if run.stage == Stage.CHECKPOINTED]
        return any(not get_mismatch_reason(run, requested) for run in runs)
    return False


def select_run(requested: Run, options: Options, should_reuse: bool) -> Run:
    """Return an equal finished run if `should_reuse`, or else `requested`, set up to resume or to
    start. Log why an earlier run is not taken. Only --keep writes anything."""
    earlier_runs = load_earlier_runs(requested)
    equal_runs = [run for run in earlier_runs if not get_mismatch_reason(run, requested)]
    same_key_runs = [r for r in earlier_runs if r.key == requested.key and r.stage > Stage.STARTED]
    stale_runs = [run for run in same_key_runs if run not in equal_runs]
    if options.keep and stale_runs and all(stale_runs[-1].stage > r.stage for r in equal_runs):
        equal_runs.append(keep_run(stale_runs, requested))
    finished_runs = [run for run in equal_runs if run.is_finished]
    if finished_runs and should_reuse:
        return finished_runs[-1]

    predecessors = finished_runs or stale_runs
    if options.overwrite and predecessors:
        requested.replaces = predecessors[-1]
    # A run with no checkpoint may be in progress, so --overwrite, which moves it, leaves it alone.
    stages = [Stage.CHECKPOINTED] if requested.replaces else [Stage.STARTED, Stage.CHECKPOINTED]
    unfinished_runs = [run for run in equal_runs if run.stage in stages]
    predecessors = predecessors or [r for r in earlier_runs if r.directory == requested.directory]
    if unfinished_runs:
        requested.directory = unfinished_runs[-1].directory
        requested.is_continuation = True
    elif predecessors:
        relation = "to replace" if requested.replaces else "beside"
        reason = get_mismatch_reason(predecessors[-1], requested)
        message = f"Training a new run {relation} {predecessors[-1].directory}, "
        message += f"as {reason}" if reason else "which seems to be equal"
        if same_key_runs and not options.overwrite:
            message += "; to use that run, stop and add --keep"
        log(f"{message}.")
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
    if not run.is_continuation:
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


def log_epoch(history: list[Record], model: models.Network, metrics: Record, hardware: str) -> None:
    """Append the epoch's metrics to `history` and print them. Stop if a value is not finite."""
    entry = {"epoch": len(history) + 1} | {name: float(value) for name, value in metrics.items()}
    sums = torch.stack([tensor.sum().float() for tensor in model.state_dict().values()])
    if not (sums.isfinite().all() and all(map(math.isfinite, entry.values()))):
        raise UserError(
            f"the loss is not finite in epoch {entry['epoch']}; lower --lr or use --precision fp32"
        )
    history.append(entry | {"hardware": hardware})
    line = EPOCH_LINE.format_map(dict.fromkeys(EPOCH_FIELDS, 0) | entry)
    log(line + "".join(f"  {k} {v:.4g}" for k, v in entry.items() if k not in EPOCH_FIELDS))


def save_result(run: Run, model: models.Network, scores: np.ndarray, dataset: Dataset) -> None:
    """Write model.pt, scores.npz and, last, run.json, which marks the run as finished."""
    if not np.isfinite(scores).all():
        raise UserError("the trained model's scores are not finite; lower --lr")
    settings = model_files.parse_settings(run.record)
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

    run.save_source()
    versions = {
        module.__name__: str(module.__version__) for module in (torch, np, scipy, soundfile)
    }
    run.record |= {
        "logits": model_files.compute_logits(model.cpu(), run.record).tolist(),
        "parameters": models.count_parameters(model),
        "multiply_adds": models.count_multiply_adds(model),
        "code": utils.hash_values(list(run.sources[0].items())),
        "versions": {"python": platform.python_version()} | versions,
        "finished": utils.get_timestamp(),
    }
    state = {k: v for k, v in model.state_dict().items() if not k.startswith("auxiliary.")}
    model_files.save_file(run.weights_path, records.convert_to_json(run.record) | {"state": state})
    utils.write_atomically(run.directory / "scores.npz", buffer.getbuffer())
    records.write_record(run.directory / "run.json", run.record)
    for name in "checkpoint.pt", "started.json":
        (run.directory / name).unlink(missing_ok=True)
    utils.delete_abandoned_files(run.directory, "*", timeout_seconds=60)
    if run.replaces:
        replace_run(run.replaces, run)


def replace_run(old: Run, run: Run) -> None:
    """Implement --overwrite: delete `old` and move `run` to its directory."""
    # A concurrent process may have put its own result there. So the directory is renamed first,
    # and deleted only if it still holds the old run.
    with suppress(OSError):
        claimed = old.directory.rename(f"{old.directory}_{os.getpid()}")
        occupant = records.load_run(claimed)
        if occupant and occupant.record.get("finished") != old.record.get("finished"):
            claimed.rename(old.directory)
        else:
            shutil.rmtree(claimed)
            run.directory = run.directory.rename(old.directory)
            log(f"replaced {run.directory}")
