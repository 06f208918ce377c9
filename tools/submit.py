"""The report's four submissions (its section 7): train nine models on the whole development set,
then write their outputs for a directory of unlabelled audio.

python tools/submit.py datasets/TAU-urban-acoustic-scenes-2020-mobile-evaluation --name Doe_MIT
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import sweep

import predict
from support import cli, clip_tables, datasets, download, tables
from support.utils import UserError, run_script, write_atomically
lazy from support import devices


class Member(NamedTuple):
    system: str
    alpha: float | None = None


A_TO_D = [Member("A"), Member("B"), Member("C"), Member("D")]
FIVE_E = [Member("E", alpha) for alpha in (0.0, 0.25, 0.5, 0.75, 1.0)]
MEMBERS = A_TO_D + FIVE_E
SUBMISSIONS = [[Member("E", 0.75)], A_TO_D, FIVE_E, MEMBERS]


def check_listed_clips(directory: Path) -> None:
    """Raise UserError if a clip in the evaluation set's table is missing: DCASE needs them all."""
    for root in [directory, directory.parent] if directory.name == "audio" else [directory]:
        table = root / download.REQUIRED_TABLES["evaluation"][0]
        rows = clip_tables.read_clip_table(table, root, ["filename"]) if table.exists() else []
        missing = [row["filename"] for row in rows if not (root / row["filename"]).is_file()]
        if missing:
            raise UserError(
                f"{root} lacks {len(missing)} of the clips in its table, such as {missing[0]};"
                " `python tools/download.py evaluation` completes it"
            )


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_training_options()
    parser.add_argument("audio", type=Path, help="the evaluation set, or any directory of clips")
    parser.add_argument("--name", default="Name_Institute", help="starts each file's name")
    parser.add_argument("--out", type=Path, default=Path("submission"), help="default: submission/")
    args = parser.parse_args(argv)
    overrides = cli.get_overrides(args)
    options = cli.get_options(args)
    directory = datasets.follow_pointer(args.audio)
    dataset_argument = args.dataset or "device"
    if not re.fullmatch(r"[A-Za-z0-9-]+_[A-Za-z0-9-]+", args.name):
        raise UserError(f"--name must have the form Name_Institute, not '{args.name}'")
    if not directory.is_dir():
        raise UserError(
            f"{directory} is not a directory; try `python tools/download.py evaluation`"
        )
    if "alpha" in overrides:
        raise UserError(f"the submissions set their own alphas; drop --alpha={overrides['alpha']}")
    check_listed_clips(directory.resolve())
    recordings = predict.list_recordings([directory], dcase=True)

    jobs = []
    for system, alpha in MEMBERS:
        job_overrides = (
            overrides | {"all_clips": True} | ({} if alpha is None else {"alpha": alpha})
        )
        settings = cli.build_settings(system, job_overrides)
        jobs.append(sweep.Job(system, dataset_argument, job_overrides, settings))
    datasets.load_dataset(dataset_argument, settings, options)  # stop if it is missing
    args.out.mkdir(parents=True, exist_ok=True)
    if failures := sweep.run_jobs(jobs, sweep.select_runs(jobs, options), options):
        raise UserError(f"failed: {', '.join(failures)}; the reasons are above")

    device = devices.select_device(args.device)
    job_runs = sweep.select_runs(jobs, options)
    models = [predict.load(run.directory, device) for run in job_runs]  # type: ignore[union-attr]
    classes = models[0].classes
    outputs = [[["filename", "scene_label", *classes]] for _ in SUBMISSIONS]
    read_error = None
    try:
        for name, chunks in predict.score_files(models, recordings):
            scores = predict.average_chunks(chunks)
            for rows, submission in zip(outputs, SUBMISSIONS, strict=True):
                mean = predict.average_models(scores[[MEMBERS.index(m) for m in submission]])
                rows.append(predict.format_dcase_row(name, classes, mean))
    except UserError as error:  # the readable clips still get their rows
        read_error = error
    for number, rows in enumerate(outputs, 1):
        path = args.out / f"{args.name}_task1a_{number}.output.csv"
        text = tables.format_csv(rows, "\t", escape_formulas=False)
        write_atomically(path, text.encode(errors="surrogateescape"))
        print(path)
    if read_error:
        raise read_error


if __name__ == "__main__":
    run_script(main)
