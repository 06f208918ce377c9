"""Train the missing runs, then print their tables. Without IDs: systems 1-34 on both TAU sets.

bash run_all.sh [ID ...] [options of train.py]
bash run_all.sh --demo    four narrow systems on synthetic scenes
bash run_all.sh --test    the tests
"""

import ctypes
import functools
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import train
from support import cache, cli, datasets, download, runs
from support.cli import Options
from support.datasets import TAU_TITLES
from support.records import Run
from support.results import get_dataset_path
from support.utils import GB, INTERRUPTED_STATUS, UserError, log, run_script
from systems import PAPER, Settings, get_paper_datasets
lazy from support import devices

DEMO_IDS = ["1", "5", "25", "34"]
DEMO_OVERRIDES = {"width": 0.08, "epochs": 12, "lr": 1e-3}
DEMO_NOTE = (
    "\nEverything runs. These scenes are synthetic, so the accuracies say nothing about the method."
    "\nNext: docs/results.md for real audio on a laptop, or `bash run_all.sh` on a GPU."
)


class Job(NamedTuple):
    """One call of train.py."""

    system: str
    dataset_argument: str
    overrides: dict[str, Any]
    settings: Settings

    def get_feature_key(self) -> tuple[str, str, int]:
        return self.dataset_argument, self.settings.feature, self.settings.size

    def format_arguments(self, options: Options) -> list[str]:
        values = {"system": self.system, "dataset": self.dataset_argument} | self.overrides
        for name, value in options._asdict().items():
            if value != Options._field_defaults[name]:
                values[name] = value
        return format_arguments(values)


def format_arguments(values: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in values.items():
        if isinstance(value, bool):
            arguments.append(cli.format_flag(name if value else f"no_{name}"))
        elif str(value).startswith("-"):
            arguments.append(f"{cli.format_flag(name)}={value}")
        else:
            arguments += [cli.format_flag(name), str(value)]
    return arguments


def list_jobs(
    ids: list[str], dataset_argument: str | None, seed_count: int | None, overrides: dict[str, Any]
) -> list[Job]:
    """Return the jobs, with those of one feature adjacent so that it is extracted once.
    Multi-Device comes before Multi-City."""
    seeds: list[dict] = [{"seed": seed} for seed in range(seed_count)] if seed_count else [{}]
    jobs = []
    for system in ids:
        try:
            settings = cli.build_settings(system, overrides)
        except UserError as error:
            raise UserError(f"system {system}: {error}") from None
        for argument in [dataset_argument] if dataset_argument else get_paper_datasets(system):
            jobs += [Job(system, argument, overrides | s, replace(settings, **s)) for s in seeds]
    keys = [job.get_feature_key() for job in jobs]
    jobs.sort(key=lambda job: (job.dataset_argument == "city", keys.index(job.get_feature_key())))
    return jobs


@contextmanager
def start_script(script: str, arguments: list[str], **keywords: Any) -> Iterator[subprocess.Popen]:
    """Run `script` during the block, then wait for it. It ends if this process does."""
    if sys.platform == "linux":  # prctl(PR_SET_PDEATHSIG) covers a SIGKILL to this process
        keywords["preexec_fn"] = functools.partial(ctypes.CDLL(None).prctl, 1, signal.SIGKILL)
    process = subprocess.Popen([sys.executable, str(ROOT / script), *arguments], **keywords)
    try:
        yield process
        process.wait()
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)  # it received Ctrl-C too, and is deleting its temporary files
        if process.returncode == INTERRUPTED_STATUS and "stderr" not in keywords:
            sys.exit(INTERRUPTED_STATUS)  # it has printed the message
        raise
    finally:
        process.kill()


def run_command(script: str, arguments: list[str]) -> bool:
    """Print and run the command, and return whether it succeeded."""
    log(shlex.join(["python", os.path.relpath(ROOT / script), *arguments]))
    with start_script(script, arguments) as process:
        process.wait()
    return process.returncode == 0


def select_runs(jobs: list[Job], options: Options) -> list[Run | None]:
    """Return each job's finished or requested run, or None if its TAU set must be fetched."""
    job_runs: list[Run | None] = []
    for argument, group in groupby(jobs, lambda job: job.dataset_argument):
        try:
            dataset = datasets.load_dataset(argument, jobs[0].settings, options)
        except UserError:
            if argument not in TAU_TITLES:
                raise
            job_runs += [None for _ in group]
            continue
        for job in group:
            requested = runs.build_run(job.system, job.settings, dataset, options.runs, "train.py")
            job_runs.append(runs.select_run(requested, options, should_reuse=True))
    return job_runs


def list_pending_jobs(jobs: list[Job], job_runs: list[Run | None]) -> list[Job]:
    pending = [j for j, run in zip(jobs, job_runs, strict=True) if not (run and run.is_finished)]
    if skipped := [job.system for job in jobs if job not in pending]:
        systems = " ".join(dict.fromkeys(skipped))
        log(f"skipping the finished runs of {systems}; `python train.py` trains a run again")
    return pending


def select_device(jobs: list[Job], options: Options, allow_fallback: bool) -> str:
    """Return "cpu" or "cuda". A GPU is tried in a child process, to hold none of its memory."""
    is_full_size = any(devices.is_full_size(job.dataset_argument, job.settings) for job in jobs)
    arguments = options.device, is_full_size, allow_fallback
    if options.device == "cpu" or not devices.has_gpu():
        return devices.select_training_device(*arguments).type
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(devices.select_training_device, *arguments).result().type


def extract_ahead(job: Job, next_job: Job, options: Options, stack: ExitStack) -> None:
    """Extract the feature of `next_job` in the background, if the cache can hold both features.
    Its errors are discarded, since `next_job` raises them again."""
    entries = []
    for _, argument, _, settings in job, next_job:
        dataset = datasets.load_dataset(argument, settings, options)
        entries.append(cache.CacheEntry(dataset, settings, options.cache))
    if sum(entry.clip_bytes.sum() for entry in entries) <= options.cache_gb * GB:
        if entries[0].list_missing_shards(entries[0].key):  # this one comes first, on all cores
            run_command("train.py", [*job.format_arguments(options), "--prepare"])
        arguments = [*next_job.format_arguments(options), "--prepare"]
        script = start_script("train.py", arguments, stderr=subprocess.DEVNULL)
        process = stack.enter_context(script)
        if hasattr(os, "setpriority"):  # training must not wait for a core
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)


def run_jobs(
    jobs: list[Job], job_runs: list[Run | None], options: Options, allow_fallback: bool = False
) -> list[str]:
    """Download what the unfinished jobs need, and run them. Return the names of failed ones."""
    pending = list_pending_jobs(jobs, job_runs)
    if not pending:
        return []
    device_type = select_device(pending, options, allow_fallback)
    if device_type == "cpu" and devices.has_gpu():
        options = options._replace(device="cpu")
    clip_counts = {}
    for argument, group in groupby(pending, lambda job: job.dataset_argument):
        dataset = download.fetch_dataset(argument, [job.settings for job in group], options)
        clip_counts[argument] = len(dataset.get_split("train"))
    if None in job_runs:  # the downloaded set may have finished runs
        pending = list_pending_jobs(pending, select_runs(pending, options))

    work = [clip_counts[job.dataset_argument] * job.settings.epochs for job in pending]
    groups = [list(group) for _, group in groupby(pending, Job.get_feature_key)]
    failures = []
    finished_work = 0
    elapsed_seconds = 0.0
    for group_jobs, next_jobs in zip_longest(groups, groups[1:]):
        with ExitStack() as stack:
            if device_type == "cuda" and next_jobs:
                extract_ahead(group_jobs[0], next_jobs[0], options, stack)
            for job in group_jobs:
                message = f"\n== {len(work)} of {len(jobs)} runs left"
                if finished_work:
                    seconds = sum(work) * elapsed_seconds / finished_work
                    message += f"; about {timedelta(seconds=round(seconds))} at the measured pace"
                log(message)
                start_time = time.monotonic()
                job_work = work.pop(0)
                if run_command("train.py", [*job.format_arguments(options), "--no-table"]):
                    finished_work += job_work
                    elapsed_seconds += time.monotonic() - start_time
                else:
                    failures.append(f"system {job.system} on {job.dataset_argument}")
    return list(dict.fromkeys(failures))


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.prog = "bash run_all.sh"
    parser.add_argument("ids", nargs="*", metavar="ID")
    parser.add_argument("--demo", action="store_true", help="synthetic scenes, no download")
    parser.add_argument("--seeds", type=int, metavar="N", help="train seeds 0 to N-1")
    parser.add_prepare_options()
    parser.add_training_options()
    args = parser.parse_intermixed_args(argv)
    overrides = cli.get_overrides(args)
    options = cli.get_options(args)
    ids = list(dict.fromkeys(map(cli.parse_system, args.ids)))
    if args.seeds is not None and ("seed" in overrides or not 1 <= args.seeds <= 100):
        raise UserError(f"--seeds must be from 1 to 100 and excludes --seed; got {args.seeds}")
    if args.demo:
        if args.dataset:
            raise UserError(f"--demo creates its own dataset; drop --dataset={args.dataset}")
        ids = ids or DEMO_IDS
        overrides = DEMO_OVERRIDES | overrides
        args.dataset = str(args.datasets / "synthetic-demo")
    log("checking the settings, the data and earlier runs")
    jobs = list_jobs(ids or PAPER, args.dataset, args.seeds, overrides)
    if args.demo and not run_command("tools/demo_data.py", [args.dataset]):
        sys.exit(1)
    if args.prepare:
        requests = [(job.dataset_argument, job.settings) for job in jobs]
        return train.prepare_features(requests, options)

    job_runs = select_runs(jobs, options)
    failures = run_jobs(jobs, job_runs, options, allow_fallback=args.demo)
    if not overrides.get("all_clips"):
        arguments = format_arguments({"runs": options.runs})
        if args.dataset:  # by the path that the runs recorded, since the dataset may have moved
            path = get_dataset_path(job_runs[0]) if job_runs[0] else args.dataset
            arguments += ["--dataset", path]
        if overrides.get("validate"):
            arguments.append("--validate")
        log("")
        if not run_command("evaluate.py", [*arguments, "--only", *ids] if ids else arguments):
            failures.append("the tables")
    if failures:
        raise UserError(f"failed: {', '.join(failures)}; the reasons are above")
    if args.demo and not args.ids:
        log(DEMO_NOTE)


if __name__ == "__main__":
    run_script(main)
