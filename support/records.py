"""A run as stored in its directory: its record, its source snapshots, and whether it is stale."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support import snapshots
from support.extraction import is_same_fingerprint
from support.utils import UserError, hash_values, log, write_atomically
from systems import SYSTEMS, Settings

type Record = dict[str, Any]  # the contents of run.json, which docs/runs.md lists

FORMAT_VERSION = 5  # of everything in a run directory
FORMAT_1_SETTINGS = {"batch_size": 100, "time_pool": False, "cosine": False, "validate": False}
# A field of data.Clip -> its key in scores.npz.
CLIP_KEYS = {"device": "device", "city": "city", "location": "place", "domain": "domain"}
Stage = IntEnum("Stage", ["STARTED", "CHECKPOINTED", "FINISHED"])


class RunKey(NamedTuple):
    """A run is equal to a requested one if their keys are equal and it is not stale."""

    system: str
    script: str
    settings: Record
    data: str  # the dataset's digest


@dataclass(eq=False)
class Run:
    directory: Path
    record: Record
    is_continuation: bool = False  # a requested run that takes over an unfinished one's directory
    replaces: Run | None = None  # the run that --overwrite deletes when this one finishes

    @cached_property
    def key(self) -> RunKey:
        """A setting newer than the run has its default. A deleted one is dropped if it was off."""
        defaults = serialise_settings(Settings())
        settings = {k: value for k, value in self.settings.items() if value or k in defaults}
        digest = self.dataset["digest"]
        return RunKey(self.record["system"], self.record["script"], defaults | settings, digest)

    @property
    def settings(self) -> Record:
        return self.record["settings"]

    @property
    def dataset(self) -> Record:
        return self.record["dataset"]

    @property
    def is_finished(self) -> bool:
        return "finished" in self.record

    @property
    def weights_path(self) -> Path:
        return self.directory / ("model.pt" if self.is_finished else "checkpoint.pt")

    @property
    def stage(self) -> Stage:
        if self.is_finished:
            return Stage.FINISHED
        return Stage.CHECKPOINTED if self.weights_path.exists() else Stage.STARTED

    @cached_property
    def arrays(self) -> Mapping[str, np.ndarray]:
        """The contents of scores.npz."""
        return np.load(io.BytesIO((self.directory / "scores.npz").read_bytes()))

    @cached_property
    def sources(self) -> list[snapshots.Snapshot]:
        """The snapshot in source/, followed by those that --keep has accepted."""
        paths = [self.directory / "source", *list_kept_directories(self.directory)]
        return list(filter(None, map(snapshots.load_snapshot, paths)))

    def save_source(self) -> None:
        """Add the files that training has read since the last call to source/."""
        self.sources[0] = snapshots.add_recorded_files(self.sources[0])
        snapshots.save_snapshot(self.sources[0], self.directory / "source")


def serialise_settings(settings: Settings) -> Record:
    """Return the settings as JSON gives them back, with lists in place of tuples."""
    try:
        return json.loads(json.dumps(asdict(settings)))
    except TypeError as error:
        raise UserError(f"Settings may hold only numbers, text and tuples: {error}") from None


def list_overrides(system: str, settings: Record) -> list[str]:
    """Return the names of the settings, except seed, that differ from SYSTEMS[system]."""
    row = serialise_settings(SYSTEMS.get(system, Settings()))
    return [k for k, value in settings.items() if k != "seed" and value != row.get(k, value)]


def list_kept_directories(run_directory: Path) -> list[Path]:
    """Return the complete source-kept-N directories, in the order of N."""
    paths = [path.parent for path in run_directory.glob("source-kept-*/files.json")]
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def upgrade_record(record: Record, path: Path) -> Record:
    """Convert the contents of a record, model or checkpoint to the current format, in memory."""
    if record["format"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format']}, from a newer release; git pull")
    if record["format"] == 1:
        record["settings"] = FORMAT_1_SETTINGS | record["settings"]
        record["changes"] = list_overrides(record["system"], record["settings"])
    if isinstance(record.get("state"), list):  # a checkpoint of format 2
        names = "model", "optimizer", "scheduler", "scaler"
        record["state"] = dict(zip(names, record["state"], strict=False))
    record["dataset"].setdefault("base_digest", record["dataset"]["digest"])
    return {"script": "train.py", "arguments": None, "probe": None, "variables": {}} | record


def convert_to_json(record: Record) -> Record:
    """Return `record` as JSON gives it back. A user's numpy or torch values become numbers."""
    return json.loads(json.dumps(record, default=lambda value: value.tolist()))


def write_record(path: Path, record: Record) -> None:
    record = convert_to_json(record)
    content = json.dumps(record | {"checksum": hash_values(record)}, indent=1)
    write_atomically(path, content.encode())


@snapshots.ignore_reads()
def load_run(directory: Path) -> Run | None:
    """Return the finished or unfinished run in `directory`, or None if it has no record."""
    path = directory / "run.json"
    if not path.exists() and (directory / "started.json").exists():
        path = directory / "started.json"
    elif not path.exists() and not (directory / "scores.npz").exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record.pop("checksum") != hash_values(record) and record["format"] <= FORMAT_VERSION:
            raise ValueError("checksum mismatch")
        run = Run(directory, upgrade_record(record, path))
        path = directory / "scores.npz"
        if run.is_finished and len(run.arrays["scores"]) != len(run.arrays["labels"]):
            raise ValueError("length mismatch")
        for path in list_kept_directories(directory):  # --keep fixes the values of newer settings
            index = json.loads((path / "files.json").read_bytes())
            run.record |= {key: index[key] for key in ("settings", "changes") if key in index}
        return run
    except UserError:
        raise
    except Exception:  # json, zipfile and numpy each raise many types
        raise UserError(f"the run {directory} is damaged: {path.name} is unreadable") from None


def load_runs(directory: Path, pattern: str = "*/*") -> list[Run]:
    """Return the unfinished runs, then the finished ones by date. Warn about damaged ones."""
    runs = []
    for run_directory in sorted(directory.glob(pattern)):
        try:
            runs.append(load_run(run_directory))
        except UserError as error:
            log(f"warning: {error}")
    return sorted(filter(None, runs), key=lambda run: run.record.get("finished", ""))


def get_stale_reason(run: Run) -> str:
    """Return why the current code would not reproduce `run`, or ""."""
    system, script, settings, _ = run.key
    if script == "train.py":  # another script may define its own rows
        if system not in SYSTEMS:
            return f"systems.py has no row {system}"
        names = set(list_overrides(system, settings)) - set(run.record["changes"])
        if names:
            return f"its row in systems.py has changed ({', '.join(sorted(names))})"
    changed_files = [snapshots.list_changed_files(source, settings) for source in run.sources]
    if any(not names for names in changed_files):  # a snapshot is equivalent to the current code
        return ""
    if run.record["format"] < FORMAT_VERSION and not list_kept_directories(run.directory):
        return f"it is from release {run.record['format']}.0.0"
    if not changed_files:
        return "its source/ is missing"
    return f"the code has changed ({', '.join(changed_files[-1])})"


def has_same_code(first: Run, second: Run) -> bool:
    """Compare the code that two runs were trained with or, if they were kept, last kept for."""
    if not (first.sources and second.sources):
        return first.record["code"] == second.record["code"]
    # Either may have additions that the other lacks, so both directions are tried.
    a, b = first.sources[-1], second.sources[-1]
    settings = first.key.settings
    return is_same_fingerprint(first.record["probe"], second.record["probe"]) and not (
        snapshots.list_changed_files(a, settings, b)
        and snapshots.list_changed_files(b, settings, a)
    )
