"""Finished runs -> results: selected by ID, directory or dataset, and grouped over seeds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import cli, datasets, published, records
from support.datasets import TAU_TITLES
from support.records import Record, Run
from support.utils import UserError, log
from systems import SYSTEMS

SUBSETS = ("seen", "unseen", "overall")


class Accuracy(NamedTuple):
    mean: float
    std: float | None  # None for one seed


class Group(NamedTuple):
    clip_count: int
    accuracy: float
    subset: str  # seen, unseen, or empty if neither applies


class Breakdown(NamedTuple):
    interval: tuple[float, float]
    log_loss: float
    groups: dict[str, dict[str, Group]]  # such as groups["device"]["s4"]
    confusion: np.ndarray


@dataclass(eq=False)
class Result:
    """Runs that differ only in their seed, with their scores on one set of test clips."""

    system: str
    name: str
    settings: Record
    overrides: list[str]  # what differs from the system's row, mostly as name=value
    stale_reason: str
    source_label: str  # which --runs directory, if there are several
    dataset: Record  # as in run.json
    cost: dict[str, int]  # parameters and multiply_adds, from format 4 on
    runs: list[Run]  # by seed
    scores: np.ndarray  # (seeds, test clips, classes)
    labels: np.ndarray  # (test clips,) class indices
    seen: np.ndarray  # (test clips,) whether a training clip has the same value of domain_field
    domain_field: str  # device, city or domain; empty if the clips have none
    clips: Mapping[str, np.ndarray]  # per test clip, under the keys of scores.npz
    test_argument: str = ""  # the value of --test
    overlap_note: str = ""  # on the clips of --test that training had
    has_other_versions: bool = False  # in its table; mark_versions sets it
    accuracies: dict[str, Accuracy] = field(default_factory=dict)  # by subset; evaluate.py sets it
    breakdown: Breakdown | None = None  # likewise

    @property
    def directory(self) -> Path:
        return self.runs[0].directory

    @property
    def is_validation(self) -> bool:
        return self.settings["validate"] and not self.test_argument

    @property
    def stale_mark(self) -> str:
        return " [stale]" if self.stale_reason and self.has_other_versions else ""

    @property
    def published_accuracies(self) -> dict[str, float]:
        if self.test_argument or self.is_validation or not self.dataset["official"]:
            return {}
        return published.get_accuracies(self.name, self.dataset["name"])

    def get_label(self, omitted_overrides: Collection[str] = ()) -> str:
        overrides = [text for text in self.overrides if text not in omitted_overrides]
        return " ".join([self.source_label, self.system, *overrides]).strip() + self.stale_mark


def build_result(runs: list[Run], stale_reason: str = "", source_label: str = "") -> Result:
    run = runs[0]
    names = run.record["changes"]
    # Only a current run is known to agree with the defaults of settings that are newer than it.
    settings = run.settings if stale_reason or source_label else run.key.settings
    overrides = [f"{name}={run.settings[name]}" for name in names]
    if run.key.script != "train.py":
        overrides.append(run.key.script)
    is_resplit = settings["all_clips"] or run.key.data != run.dataset["base_digest"]
    if run.dataset["name"] in TAU_TITLES and not (run.dataset["official"] or is_resplit):
        overrides.append("unofficial-lists")
    return Result(
        system=run.key.system,
        name=published.describe_settings(settings, omitted=names),
        settings=settings,
        overrides=overrides,
        stale_reason=stale_reason,
        source_label=source_label,
        dataset=run.dataset,
        cost={key: run.record[key] for key in ("parameters", "multiply_adds") if key in run.record},
        runs=runs,
        scores=np.stack([other.arrays["scores"] for other in runs]),
        labels=run.arrays["labels"],
        seen=run.arrays["seen"],
        domain_field=run.dataset["shift"],
        clips=run.arrays,
    )


def get_pooling_key(run: Run) -> tuple:
    """Return the run's key without its seed, and with the test clips in place of the training
    clips, which the seed may have drawn."""
    key = run.key._replace(settings=run.key.settings | {"seed": 0}, data=run.dataset["base_digest"])
    return key, [run.arrays[name].tolist() for name in ("name", "labels", "seen")]


def group_seeds(runs: list[Run], source_label: str = "") -> list[Result]:
    """Pool the runs with the same pooling key and code; of one seed, the last. A run with a
    `source_label` is someone else's, and is never marked stale."""
    groups: list[tuple[str, tuple, list[Run]]] = []  # stale reason, pooling key, runs
    for run in runs:
        reason = "" if source_label else records.get_stale_reason(run)
        key = get_pooling_key(run)
        is_current = not (reason or source_label)
        for group_reason, group_key, members in groups:
            if (group_reason, group_key) == (reason, key):
                if is_current or records.has_same_code(members[0], run):
                    members.append(run)
                    break
        else:
            groups.append((reason, key, [run]))
    results = []
    for reason, _, members in groups:
        runs_by_seed = dict(sorted({run.settings["seed"]: run for run in members}.items()))
        results.append(build_result(list(runs_by_seed.values()), reason, source_label))
    return results


def mark_versions(results: list[Result]) -> None:
    """Mark the results that are versions of one row. Log the others that are stale, in one line."""
    rows = [(r.source_label, r.system, r.overrides, r.dataset["base_digest"]) for r in results]
    for result, row in zip(results, rows, strict=True):
        result.has_other_versions = rows.count(row) > 1
    if unmarked := [r for r in results if r.stale_reason and not r.has_other_versions]:
        systems = ", ".join(dict.fromkeys(result.system for result in unmarked))
        reasons = "; ".join(dict.fromkeys(result.stale_reason for result in unmarked))
        log(f"note: other code trained the rows of {systems}: {reasons}")


def load_finished_runs(directory: Path, pattern: str = "*/*") -> list[Run]:
    return [run for run in records.load_runs(directory, pattern) if run.is_finished]


def get_dataset_path(run: Run) -> str:
    """Return the path that the run trained on, or the name of a TAU set."""
    return run.dataset["name" if run.dataset["name"] in TAU_TITLES else "root"]


def filter_by_dataset(runs: list[Run], argument: str) -> list[Run]:
    """Return the runs on the data that --dataset names: by its absolute path, or else by the path
    as typed for training or the directory's name in runs/."""
    path = (
        argument if argument in TAU_TITLES else str(datasets.resolve_dataset(argument, Path())[1])
    )
    matches = [run for run in runs if get_dataset_path(run) == path]
    if not matches:
        name = Path(argument).as_posix()
        matches = [r for r in runs if name in (r.dataset.get("typed"), r.directory.parent.name)]
    digests = {run.dataset["base_digest"] for run in matches}
    return [run for run in runs if run.dataset["base_digest"] in digests]


def load_results(
    ids: list[str], runs_directories: list[Path], dataset_argument: str | None, validate: bool
) -> list[Result]:
    """Return the results of the systems `ids`, or of all; with `validate`, of validation runs."""
    results = []
    all_runs = []
    for directory in runs_directories:
        runs = load_finished_runs(directory)
        if len(runs_directories) > 1 and not runs:
            raise UserError(f"--runs={directory} has no DATASET/RUN/run.json")
        all_runs += runs
        runs = filter_by_dataset(runs, dataset_argument) if dataset_argument else runs
        if ids:
            runs = [run for run in runs if run.key.system.casefold() in map(str.casefold, ids)]
        runs = [run for run in runs if run.settings["validate"] or not validate]
        results += group_seeds(runs, str(directory) if len(runs_directories) > 1 else "")
    systems = [cli.parse_system(text, [*SYSTEMS, *(r.system for r in results)]) for text in ids]
    if not results and (ids or dataset_argument):
        paths = ", ".join(sorted(set(map(get_dataset_path, all_runs)))) or "no dataset"
        raise UserError(
            f"{runs_directories[0]} has no finished run of {' '.join(systems) or 'any system'} on"
            f" {dataset_argument or 'any dataset'} (it has runs on {paths}); train one"
        )
    return results


def resolve_result(
    argument: str,
    runs_directories: list[Path],
    dataset_argument: str | None,
    validate: bool = False,
) -> Result:
    """Return the result, over all seeds, that an ID or a run directory names. Its first run is the
    one in that directory, or else the lowest seed."""
    path = Path(argument)
    is_id = argument.casefold() in map(str.casefold, SYSTEMS)
    if is_id or (path.name == argument and not path.is_dir()):
        result = select_result(
            load_results([argument], runs_directories, dataset_argument, validate)
        )
        log(f"system {result.system}: {result.directory}")
        return result
    run = records.load_run(path)
    if not (run and run.is_finished):
        raise UserError(f"{argument} is neither a system's ID nor a directory with a run.json")
    if dataset_argument and not filter_by_dataset([run], dataset_argument):
        raise UserError(
            f"{argument} was trained on {get_dataset_path(run)}, not on {dataset_argument}; drop"
            " --dataset, or score it on those clips with --test"
        )
    source_label = path.parent.parent.name if len(runs_directories) > 1 else ""
    results = group_seeds([*load_finished_runs(path.parent, "*"), run], source_label)
    result = next(result for result in results if run in result.runs)
    runs = sorted(result.runs, key=lambda other: other is not run)
    return build_result(runs, result.stale_reason, source_label)


def select_result(results: list[Result]) -> Result:
    """Prefer the dataset `device`, then test runs, then the fewest overrides, then current code."""

    def get_rank(result: Result) -> tuple:
        run_type = result.is_validation, result.settings["all_clips"]
        is_stale = bool(result.stale_reason)
        return result.dataset["name"] != "device", run_type, len(result.overrides), is_stale

    best = [result for result in results if get_rank(result) == min(map(get_rank, results))]
    if len(best) > 1:
        directories = ", ".join(str(result.directory) for result in best)
        raise UserError(f"system {best[0].system} has several runs; name one of {directories}")
    return best[0]


def group_by_data(results: list[Result]) -> list[list[Result]]:
    """Return the results on each version of the training data, with validation results last."""
    groups: dict[tuple[bool, str], list[Result]] = {}
    for result in sorted(results, key=lambda result: result.is_validation):
        groups.setdefault((result.is_validation, result.dataset["base_digest"]), []).append(result)
    return list(groups.values())


def check_same_clips(results: list[Result]) -> None:
    """Raise UserError unless all results score the same clips, which none of them trained on."""
    first = results[0]
    for result in results:
        if result.settings["all_clips"] and not result.test_argument:
            raise UserError(f"{result.directory} trained on the test clips, so it has no accuracy")
        is_same = first.dataset["digest"] == result.dataset["digest"]
        if "checksum" in first.clips and "checksum" in result.clips:  # absent in formats 1 and 2
            labels = [np.strings.lower(r.dataset["classes"])[r.labels] for r in (first, result)]
            checksums = first.clips["checksum"], result.clips["checksum"]
            is_same = np.array_equal(*checksums) and np.array_equal(*labels)
        if not is_same:
            raise UserError(
                f"{first.directory} and {result.directory} were scored on different clips; give"
                " both the same ones with --test"
            )
