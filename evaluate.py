"""Print the accuracy tables of finished runs.

python evaluate.py                      every table that has a run
python evaluate.py --system 34          also per device, city and class
python evaluate.py --compare 1 34       the difference, with its interval
python evaluate.py --ensemble A B C D   by ID or run directory
python evaluate.py --only 1 34 --test my_phone   their saved models on other clips
python evaluate.py --published          the papers' own figures
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
lazy from scipy import special

import data
from data import Clip
from support import cli, datasets, results, tables
from support.records import CLIP_KEYS, Run
from support.results import SUBSETS, Result
from support.utils import UserError, fold_case, hash_file, log, run_script, show_progress
lazy import predict
lazy from support import devices


def mark_correct(result: Result) -> np.ndarray:
    """Return (seeds, clips): whether the class with the highest score is the true one."""
    return result.scores.argmax(axis=-1) == result.labels


def mark_subset(result: Result, subset: str) -> np.ndarray:
    """Return (clips,): whether each test clip is in the subset seen, unseen or overall."""
    if subset == "overall":
        return np.ones_like(result.seen)
    if not result.domain_field:
        return np.zeros_like(result.seen)
    return result.seen if subset == "seen" else ~result.seen


def compute_accuracies(result: Result) -> dict[str, results.Accuracy]:
    """Return the mean and the sample deviation over seeds, in percent, per non-empty subset."""
    is_correct = mark_correct(result)
    accuracies = {}
    for subset in SUBSETS:
        mask = mark_subset(result, subset)
        if mask.any():
            percent = 100 * is_correct[:, mask].mean(axis=1)  # (seeds,)
            std = percent.std(ddof=1) if len(percent) > 1 else None
            accuracies[subset] = results.Accuracy(percent.mean(), std)
    return accuracies


def get_locations(result: Result) -> np.ndarray:
    """Return each test clip's location or, if locations are unknown, its own index."""
    locations = result.clips[CLIP_KEYS["location"]]
    return locations if (locations != "").all() else np.arange(len(locations))


def estimate_variance(values: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """Return the jackknife variance of the mean of `values`, and its degrees of freedom. Clips of
    one location are correlated, so each group is left out as a whole."""
    _, group_indices = np.unique(groups, return_inverse=True)
    sums, sizes = np.bincount(group_indices, values), np.bincount(group_indices)
    if len(sizes) < 2:
        return np.inf, 1
    means = (sums.sum() - sums) / (sizes.sum() - sizes)
    return float(means.var() * (len(sizes) - 1)), len(sizes) - 1


def compute_half_width(first: np.ndarray, second: np.ndarray, locations: np.ndarray) -> float:
    """Return half the 95% interval of a difference in accuracy, from two (seeds, clips) arrays of
    mark_correct. The variance over locations and each system's variance over seeds add up."""
    estimates = [estimate_variance(second.mean(axis=0) - first.mean(axis=0), locations)]
    for is_correct in first, second:
        if len(is_correct) > 1:
            estimates.append(estimate_variance(is_correct.mean(axis=1), np.arange(len(is_correct))))
    variances, degrees = np.array(estimates).T
    variance = float(variances.sum())
    if variance in (0, np.inf):  # nothing varies, or there is one location: the width is undefined
        return np.inf
    total_degrees = variance**2 / (variances**2 / degrees).sum()  # Welch-Satterthwaite
    return float(special.stdtrit(total_degrees, 0.975) * np.sqrt(variance))  # Student's t


def compare_results(first: Result, second: Result) -> dict[str, tuple[float, ...]]:
    """Return both accuracies and the half-width, in percent, per subset. A clip counts as seen or
    unseen only if it is so for both results."""
    results.check_same_clips([first, second])
    if first.directory.resolve() == second.directory.resolve():
        raise UserError(f"both arguments of --compare name {first.directory}; name two runs")
    differences: dict[str, tuple[float, ...]] = {}
    for subset in SUBSETS if first.domain_field == second.domain_field else ["overall"]:
        mask = mark_subset(first, subset) & mark_subset(second, subset)
        if mask.any():
            a, b = mark_correct(first)[:, mask], mark_correct(second)[:, mask]
            half_width = compute_half_width(a, b, get_locations(first)[mask])
            differences[subset] = 100 * a.mean(), 100 * b.mean(), 100 * half_width
    return differences


def compute_interval(is_correct: np.ndarray, locations: np.ndarray) -> tuple[float, float]:
    """Return Wilson's 95% interval for one accuracy, which stays valid near 100%. Its n is the
    number of independent clips that would have the same variance."""
    p = is_correct.mean()
    z = 1.96
    variance, degrees = estimate_variance(is_correct, locations)
    n = degrees + 1.0  # the number of locations, which is used if they do not vary
    if 1e-20 < variance < np.inf:  # more than rounding error
        n = min(len(is_correct), p * (1 - p) / variance * n / degrees)
    denominator = 1 + z**2 / n
    centre = (p + z**2 / (2 * n)) / denominator
    half_width = z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2)) / denominator
    return 100 * max(0, centre - half_width), 100 * (centre + half_width)


def list_training_clips(result: Result) -> list[Clip]:
    """Return the origins of the result's training clips. Formats 1 and 2 did not store them."""
    origins: set[tuple[str, ...]] = set()
    for run in result.runs:
        if "train_checksum" in run.arrays:
            columns = [run.arrays[f"train_{key}"].tolist() for key in CLIP_KEYS.values()]
            origins.update(zip(*columns, strict=True))
    return [Clip("", "", "train", *origin) for origin in origins]


def compute_breakdown(result: Result) -> results.Breakdown:
    """Return the interval, the log loss, the accuracy per group, and the confusion matrix."""
    is_correct = mark_correct(result)
    labels = result.labels
    classes = result.dataset["classes"]
    interval = compute_interval(is_correct.mean(axis=0), get_locations(result))
    probabilities = predict.compute_probabilities(result.scores)[:, np.arange(len(labels)), labels]
    log_loss = -np.log(np.maximum(probabilities, 1e-15)).mean()

    train = list_training_clips(result)
    groups: dict[str, dict[str, results.Group]] = {}
    for field in "device", "city", "domain", "class":
        values = np.array(classes)[labels] if field == "class" else result.clips[field]
        seen_values = set(data.get_domains(train, "" if field == "class" else field)) - {""}
        if field == result.domain_field:
            seen_values.update(values[result.seen].tolist())
        for value in sorted(set(values.tolist()) - {""}):
            mask = values == value
            subset = ("seen" if value in seen_values else "unseen") if seen_values else ""
            group = results.Group(mask.sum(), 100 * is_correct[:, mask].mean(), subset)
            groups.setdefault(field, {})[value] = group

    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels, result.scores.argmax(axis=-1)), 1)  # [true, predicted] += 1
    return results.Breakdown(interval, log_loss, groups, confusion)


def build_ensemble(members: list[Result]) -> Result:
    """Return the result of averaging the clip scores of each member's first run."""
    results.check_same_clips(members)
    first = members[0]
    settings = members[0].settings
    for member in members:
        if member.dataset["classes"] != first.dataset["classes"]:
            raise UserError(f"{first.directory} and {member.directory} have different classes")
        settings = {k: value for k, value in settings.items() if member.settings.get(k) == value}
    cost_keys = first.cost if all(member.cost for member in members) else {}
    return replace(
        first,
        system="+".join(member.system for member in members),
        name="ensemble",
        settings={"validate": first.settings["validate"]} | settings,
        overrides=list(dict.fromkeys(text for member in members for text in member.overrides)),
        stale_reason=max(member.stale_reason for member in members),
        cost={key: sum(member.cost[key] for member in members) for key in cost_keys},
        runs=[member.runs[0] for member in members],
        scores=predict.average_models(np.array([member.scores[0] for member in members]))[None],
        seen=np.any([member.seen for member in members], axis=0),
        domain_field=first.domain_field if len({m.domain_field for m in members}) == 1 else "",
    )


def remove_overlap(
    directory: Path, clips: list[Clip], group: list[Result]
) -> tuple[list[Clip], np.ndarray, str]:
    """Drop the clips whose bytes or location any result in `group` trained on. Return the other
    clips, their checksums, and a note for the table."""
    runs = [run for result in group for run in result.runs]
    train_checksums = {value for run in runs for value in run.arrays.get("train_checksum", ())}
    train_locations = {clip.location for r in group for clip in list_training_clips(r)} - {""}
    kept = {}
    for clip in show_progress(clips, "checking clips", len(clips), "clip"):
        checksum = hash_file(directory / clip.name)[:16].encode()
        if checksum not in train_checksums and clip.location not in train_locations:
            kept[clip] = checksum
    if not kept:
        raise UserError(f"every clip in {directory}, or its location, was trained on")
    notes = []
    if len(kept) < len(clips):
        count = f"{len(clips) - len(kept)} of {len(clips)}"
        notes.append(f"{count} clips are left out: training had their bytes or their location.")
    if systems := {run.key.system for run in runs if "train_checksum" not in run.arrays}:
        notes.append(f"Overlap is unchecked for the older runs of {', '.join(sorted(systems))}.")
    return list(kept), np.array(list(kept.values())), " ".join(notes)


def rescore_results(group: list[Result], test_argument: str, options: cli.Options) -> list[Result]:
    """Implement --test: score the saved models of results with the same training data."""
    directory, clips = datasets.load_test_clips(test_argument, options.datasets)
    for result in group:
        for clip in clips:
            if fold_case(clip.label) not in map(fold_case, result.dataset["classes"]):
                raise UserError(
                    f"{clip.name} has the class '{clip.label}', which {result.directory} lacks;"
                    f" its classes are {', '.join(result.dataset['classes'])}"
                )
    clips, checksums, note = remove_overlap(directory, clips, group)
    arrays = {key: np.array(data.get_domains(clips, field)) for field, key in CLIP_KEYS.items()}
    recordings = [predict.Recording(clip.name, directory / clip.name) for clip in clips]
    device = devices.select_device(options.device)
    rescored = []
    for result in group:
        members = [predict.load(run.directory, device) for run in result.runs]
        scores = [predict.average_chunks(c) for _, c in predict.score_files(members, recordings)]
        train = list_training_clips(result)
        classes = list(map(fold_case, members[0].classes))
        field = data.get_domain_field(result.dataset["name"], train + clips) if train else ""
        result = replace(
            result,
            scores=np.swapaxes(scores, 0, 1),  # (clips, seeds, classes) -> (seeds, clips, classes)
            labels=np.array([classes.index(fold_case(clip.label)) for clip in clips]),
            seen=data.mark_seen(train, clips, field),
            domain_field=field,
            clips=arrays | {"checksum": checksums},
            test_argument=test_argument,
            overlap_note=note,
        )
        rescored.append(result)
    return rescored


def print_results(
    selected: list[Result], ids: list[str], output_format: str = "text", is_detailed: bool = False
) -> None:
    for result in selected:
        result.accuracies = compute_accuracies(result)
        result.breakdown = compute_breakdown(result) if is_detailed else None
    tables.print_results(selected, ids, output_format)


def print_runs(finished_runs: list[Run], as_table: bool) -> None:
    """Print the accuracy of runs that train.py has finished, as a table or as log lines."""
    if finished_runs[0].settings["all_clips"]:
        return log("A model that was trained on all clips gets an accuracy only with --test.")
    if as_table:
        return print_results(results.group_seeds(finished_runs), [finished_runs[0].key.system])
    for run in finished_runs:
        accuracies = compute_accuracies(results.build_result([run]))
        summary = ", ".join(f"{subset} {mean:.1f}" for subset, (mean, _) in accuracies.items())
        log(f"finished {run.directory}: {summary}")


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--system", metavar="ID", help="one system, in detail")
    add("--only", nargs="+", default=[], metavar="ID", help="one table of these systems")
    add("--compare", nargs=2, metavar="RUN", help="the second minus the first, over all seeds")
    add("--ensemble", nargs="+", metavar="RUN", help="score the mean of these runs' clip scores")
    add = parser.add_argument
    add("--dataset", help="only the runs that trained on it: device, city, a directory or a table")
    add("--format", choices=["text", "markdown", "latex", "csv"], default="text")
    add("--validate", action="store_true", help="only the validation runs")
    add("--runs", type=Path, nargs="+", default=[Path("runs")], help="several share one table")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--test", metavar="CLIPS", help="score CLASS/ directories, a clip table or a test split")
    add("--published", action="store_true", help="only the papers' accuracies")
    parser.add_device_option()
    parser.add_directory_options("datasets")
    args = parser.parse_args(argv)
    ids = [args.system] if args.system else args.only
    if args.published:
        return tables.print_published(list(map(cli.parse_system, ids)), args.dataset, args.format)

    filters = args.runs, args.dataset, args.validate
    if args.compare or args.ensemble:
        selected = [results.resolve_result(run, *filters) for run in args.compare or args.ensemble]
        groups = [selected]
    else:  # a run of --all-clips has no test scores of its own
        selected = results.load_results(ids, *filters)
        groups = results.group_by_data([r for r in selected if args.test or r.scores.size])
    if args.ensemble:
        groups = [[replace(result, runs=result.runs[:1]) for result in selected]]
    if args.test:
        options = cli.Options(datasets=args.datasets, device=args.device)
        groups = [rescore_results(group, args.test, options) for group in groups]
    selected = [result for group in groups for result in group]

    if not selected:
        message = f"{args.runs[0]} has no finished run with test scores; train one with train.py"
        if ids or args.dataset or args.test:
            raise UserError(message)
        log(message)
    if args.compare:
        first, second = selected
        tables.print_comparison(first, second, compare_results(first, second), args.format)
    elif args.ensemble:
        ensemble = build_ensemble(selected)
        print_results([ensemble], [ensemble.system], args.format, is_detailed=True)
    else:
        print_results(selected, ids, args.format, is_detailed=bool(args.system))


if __name__ == "__main__":
    run_script(main)
