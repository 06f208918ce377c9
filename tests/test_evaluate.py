import re
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    DEVICE_DIRECTORY,
    edit,
    find_run,
    fit,
    make_city,
    make_tau,
    mark_official,
    read_arrays,
    read_fold,
    read_record,
    read_table,
    read_weights,
    run,
    write_record,
)

from evaluate import compute_half_width, compute_interval
from systems import SYSTEMS

LABELS = np.array([0, 0, 0, 0, 1, 1, 1, 1])  # test clips by name; of each four, two are unseen


def train_template(system, dataset, **keywords):
    """Train a run outside runs/, for `make_run` to copy."""
    runs_directory = Path("templates", Path(dataset).name)
    fit(system, "--epochs=1", f"--runs={runs_directory}", dataset=dataset, **keywords)
    return find_run(system, runs_directory)


@pytest.fixture
def make_run(trained_once):
    """A function that writes a finished run whose errors are exactly the clips `misclassified`."""

    def write_run(system, misclassified, template=None, confidence=0.6, seed=0, **overrides):
        template = template or find_run("1" if system == "1" else "34", trained_once / "runs")
        parts = [system, *(f"{name}={value}" for name, value in overrides.items()), f"seed={seed}"]
        directory = Path("runs", template.parent.name, "_".join(parts))
        while directory.exists():
            directory = Path(f"{directory}_v2")
        shutil.copytree(template, directory)
        settings = asdict(SYSTEMS[system]) | overrides | {"seed": seed}
        fields = {"system": system, "settings": settings, "changes": list(overrides)}
        write_record(directory, read_record(directory) | fields)
        predictions = LABELS ^ np.isin(np.arange(8), misclassified)
        scores = np.where(np.eye(2)[predictions], confidence, 0.2)
        np.savez(directory / "scores.npz", **read_arrays(directory) | {"scores": scores})
        return directory

    return write_run


def split_cells(line):
    return re.split(r" {2,}", line.strip())


def test_table_two_on_both_tau_sets_with_two_seeds(fork, make_run):
    edit(fork / "train.py", "BATCH_NORM_BATCHES = 4", "BATCH_NORM_BATCHES = 1")  # for speed
    mark_official(fork, "device", read_fold(make_tau(DEVICE_DIRECTORY, 2, seconds=10)))
    mark_official(fork, "city", make_city())
    device, city = (train_template("5", dataset, root=fork) for dataset in ("device", "city"))
    make_run("5", [2], device)  # 2, 3, 6 and 7 are unseen
    make_run("5", [0, 2, 3, 6], device, seed=1)
    make_run("5", [0, 1, 2, 3, 4], city)  # 0, 1, 4 and 5 are unseen
    make_run("5", [0, 1, 2, 3, 4, 5, 6], city, seed=1)
    title, header, _, *rows = run("evaluate.py", root=fork).stdout.splitlines()
    assert title == "Table II: accuracy (%) on Multi-Device and Multi-City"
    assert list(zip(split_cells(header), split_cells(rows[4]), strict=True)) == [
        ("ID", "5"),
        ("System", "SDBD 201"),
        ("Seen device", "87.5 ± 17.7 (65.6)"),  # 100 and 75
        ("Unseen device", "50.0 ± 35.4 (49.7)"),  # 75 and 25
        ("Overall", "68.8 ± 26.5 (60.3)"),  # 87.5 and 50
        ("Seen city", "37.5 ± 17.7 (72.6)"),  # 50 and 25
        ("Unseen city", "12.5 ± 17.7 (56.5)"),  # 25 and 0
        ("Overall", "25.0 ± 17.7 (62.9)"),  # 37.5 and 12.5
        ("Seeds", "2/2"),
    ]
    assert split_cells(rows[0]) == ["1", "Baseline"]


def test_accuracy_breakdown_and_standard_deviation(make_run):
    make_run("34", [2, 3, 6])
    (row,) = read_table("--system", "34")
    expected = {"seen": 100, "unseen": 25, "overall": 62.5, "device:s4": 25, "class:high": 50}
    expected |= {"log_loss": -(5 * np.log(0.75) + 3 * np.log(0.25)) / 8}
    expected |= {"interval_low": 30.57, "interval_high": 86.32}  # Wilson's, for 5 of 8
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=0.005)
    second = make_run("34", [2], seed=1)
    shutil.copytree(second, f"{second} copy")
    (row,) = read_table()
    assert (row["seeds"], row["unseen"], row["unseen_std"]) == ("2", "50.00", "35.36")
    lines = run("evaluate.py", "--system=34").stdout.splitlines()
    assert [line.split()[2:] for line in lines[-2:]] == [["5", "3"], ["1", "7"]]  # confusion


def test_interval_widens_when_clips_of_a_location_fail_together():
    low, _ = compute_interval(np.repeat([0.0, 1.0], 4), np.repeat(["x", "y"], 4))
    assert low == pytest.approx(9.45, abs=0.005)  # Wilson's, for 1 of 2


@pytest.mark.parametrize("seed_count, seed_std", [(1, 0), (3, 0), (3, 0.3), (5, 0.3)])
def test_interval_of_a_difference_covers_the_true_value(seed_count, seed_std):
    """Locations differ in difficulty and in their gain, and seeds differ in skill."""
    rng, locations = np.random.default_rng(0), np.arange(40).repeat(10)
    gains, half_widths = [], []
    for _ in range(1000):
        hits, difficulty = [], rng.normal(0, 1, 40)
        for skill in 0.5, 0.9:
            logits = (skill + difficulty + rng.normal(0, 0.5, 40))[locations]
            noise = rng.logistic(size=(seed_count, len(locations)))
            hits.append(logits + rng.normal(0, seed_std, (seed_count, 1)) > noise)
        gains.append(hits[1].mean() - hits[0].mean())
        half_widths.append(compute_half_width(*hits, locations))
    assert 0.93 < np.mean(np.abs(gains - np.mean(gains)) < half_widths) < 0.985


def test_compare_pairs_the_clips_and_uses_all_seeds(make_run):
    make_run("1", [2, 3, 6])
    directory = make_run("34", [2])
    seen, unseen, overall = read_table("--compare", "1", "34")
    assert (seen["difference"], seen["low"], overall["difference"]) == ("+0.0", "", "+25.0")
    # Paired t for the differences 0, 1, 1, 0: 50 +- 3.182 x 28.87.
    assert (unseen["difference"], unseen["low"], unseen["high"]) == ("+50.0", "-41.9", "+141.9")
    make_run("34", [2, 3], seed=1)
    make_run("34", [], alpha=0.5)
    assert read_table("--compare", directory, "1")[1]["difference"] == "-37.5"
    assert read_table("--compare", "34", "1")[1]["difference"] == "-37.5"


def test_compare_counts_a_location_once(make_run):
    for directory in make_run("1", [0, 1, 2, 3], tag="mine"), make_run("34", []):
        arrays = read_arrays(directory) | {"place": np.repeat(list("wxyz"), 2)}
        np.savez(directory / "scores.npz", **arrays)
    overall = read_table("--compare", "1", "34")[2]
    # Paired t for the locations' differences 1, 1, 0, 0. By clips it would be +5.3 to +94.7.
    assert (overall["low"], overall["high"]) == ("-41.9", "+141.9")
    assert (overall["first_tag"], overall["second_size"]) == ("mine", "201")
    assert overall["first_stale"] == "no"


def test_runs_compare_whenever_their_test_clips_are_equal(make_run):
    first = make_run("1", [0])
    second = make_run("1", [], train_template("1", make_tau(Path("fewer"), 2)))
    assert read_table("--compare", first, second)[2]["difference"] == "+12.5"
    third = make_run("1", [], train_template("1", make_tau(Path("longer"), 2, seconds=1.1)))
    run("evaluate.py", "--compare", first, third, error="longer.*--test")
    run("evaluate.py", "--compare", first, second, "--dataset=fewer", error="fewer.*--test")


def test_row_is_named_from_its_own_settings(make_run):
    make_run("34", [])
    make_run("34", [0], alpha=0.3, batch_size=50)
    plain, changed = read_table()
    assert plain["name"].endswith("alpha 1)") and changed["name"].endswith("alpha 0.3)")
    assert (changed["system"], changed["alpha"], changed["batch_size"]) == ("34", "0.3", "50")
    assert len(run("evaluate.py").stdout.splitlines()) == 5  # no blank rows


def test_published_metrics_need_the_official_clips_and_the_papers_row(fork, make_run):
    rows = read_fold(make_tau(DEVICE_DIRECTORY, 2, seconds=10))
    edit(fork / "train.py", "BATCH_NORM_BATCHES = 4", "BATCH_NORM_BATCHES = 1")  # for speed
    make_run("1", [], train_template("1", "device", root=fork))
    mark_official(fork, "device", rows)
    edit(fork / "systems.py", '"5": Settings("sdbd", 201', '"5": Settings("sdbd", 201, epochs=3')
    template = train_template("34", "device", root=fork)
    make_run("34", [], template)
    directory = make_run("5", [], template, epochs=3)
    write_record(directory, read_record(directory) | {"changes": []})  # the row sets epochs=3
    unofficial, edited, paper = read_table(root=fork)
    assert (unofficial["published_unseen"], unofficial["changed"]) == ("", "unofficial-lists")
    assert (edited["published_unseen"], edited["name"]) == ("", "SDBD 201 + epochs=3")
    assert paper["published_unseen"] == "62.2"
    stdout = run("evaluate.py", root=fork).stdout
    assert "100.0 (62.2)" in stdout and "\n33  SDBD 101 + RFL (RCE, alpha 1)\n" in stdout


def test_published_metrics_are_complete_and_consistent():
    rows = read_table("--published")
    overall = {(row["dataset"], row["system"]): row["overall"] for row in rows}
    assert len(overall) == 2 * 34 + 6
    assert (overall["city", "31"], overall["device", "E"]) == ("63.8", "64.3")
    for row in rows:  # the papers' test splits have 2/3 seen devices and 40% seen cities
        seen_share = 2 / 3 if row["dataset"] == "device" else 0.397
        expected = seen_share * float(row["seen"]) + (1 - seen_share) * float(row["unseen"])
        assert float(row["overall"]) == pytest.approx(expected, abs=0.11), row


def test_ensemble_averages_clip_scores(make_run):
    make_run("X2", [0, 1], confidence=0.3)
    directory = make_run("34", [1, 2], confidence=0.9)
    assert read_table("--ensemble", "x2", directory)[0]["overall"] == "75.00"
    assert "75.0" in run("evaluate.py", "--ensemble", "X2", "34").stdout


def test_model_trained_on_the_test_clips_gets_no_accuracy(toy):
    assert fit("1", "--all-clips").stdout == "" and read_table() == []
    run("evaluate.py", "--ensemble", "1", error="all_clips")


def test_several_runs_directories_share_a_table_and_are_never_stale(make_run):
    directory = make_run("34", [0])
    (directory / "model.pt").unlink()
    shutil.copytree("runs", "alice")
    record = read_record(directory) | {"system": "Z9", "code": "0"}
    record["settings"] |= {"dropout": 0.2, "feature": "mfcc"}
    write_record(directory, record)
    Path("runs").rename("bob")
    alice, bob = read_table("--runs", "alice", "bob")
    assert (alice["source"], alice["overall"], alice["stale"]) == ("alice", "87.50", "no")
    assert (bob["system"], bob["dropout"], bob["stale"]) == ("Z9", "0.2", "no")
    stdout = run("evaluate.py", "--runs", "alice", "bob", "--only", "z9").stdout
    assert "bob     Z9  mfcc 201 + RFL (RCE, alpha 1) + dropout=0.2" in stdout


@pytest.mark.parametrize("file", ["run.json", "scores.npz"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:200])]
)
def test_damaged_run_is_named_and_the_others_print(trained, file, damage):
    damage(find_run("25") / file)
    result = run("evaluate.py", "--only", "1", "25", "34")
    assert find_run("25").name in result.stderr and file in result.stderr
    assert re.findall(r"(?m)^\d+", result.stdout) == ["1", "34"]


def test_cells_are_escaped_in_every_format(make_run):
    tags = ["-1+2", "-1.5", "=1+1", 'a_b & c|d,"e"']
    for index, tag in enumerate(tags):
        directory = make_run("34", [], seed=index)
        record = read_record(directory) | {"changes": ["tag"]}
        record["settings"]["tag"] = tag
        write_record(directory, record)
    assert {row["tag"] for row in read_table()} == {"'-1+2", "-1.5", "'=1+1", tags[3]}
    assert r"a\_b \& c\textbar{}d" in run("evaluate.py", "--format=latex").stdout
    assert r"a\_b \& c\|d" in run("evaluate.py", "--format=markdown").stdout


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex"])
def test_shared_settings_appear_once_in_the_caption(make_run, output_format):
    for alpha in 0.3, 0.5:
        make_run("34", [], alpha=alpha, epochs=2, cosine=True)
    make_run("X3", [], epochs=2)  # its row has cosine=True
    stdout = run("evaluate.py", f"--format={output_format}").stdout
    assert stdout.count("epochs=2") == 1 and "on toy, with epochs=2" in stdout
    assert stdout.count("cosine=True") == 1
    assert stdout.count("alpha=0.3") == stdout.count("alpha=0.5") == 1


def test_details_mark_unseen_devices_and_give_the_size(trained):
    lines = run("evaluate.py", "--system=34").stdout.splitlines()
    cells = [split_cells(line) for line in lines]
    assert {("a", "seen"), ("s4", "unseen"), ("lyon", "seen")} <= {tuple(c[:2]) for c in cells}
    (row,), record = read_table("--only=34"), read_record(find_run())
    weights = read_weights(find_run())
    expected = sum(x.numel() for k, x in weights.items() if k.endswith(("weight", "bias")))
    assert record["parameters"] == int(row["parameters"]) == expected
    assert record["multiply_adds"] == int(row["multiply_adds"]) > expected
    assert [f"{expected:,}", f"{record['multiply_adds']:,}"] in [c[-2:] for c in cells]


PRINT_FIGURE = """
from matplotlib.figure import Figure
def print_lines(figure, *arguments, **keywords):
    for ax in figure.axes:
        for bars in ax.containers:
            print(bars.get_label(), *map(float, bars[0].get_xydata().ravel()), sep=";")
Figure.savefig = print_lines
"""


def test_setting_figure_joins_the_rows_that_otherwise_agree(make_run):
    pytest.importorskip("matplotlib")
    make_run("5", [2])  # 2, 3, 6 and 7 are unseen
    make_run("5", [0, 2, 3], seed=1)
    make_run("3", [0, 1, 2, 3, 6])
    make_run("34", [])
    make_run("34", [7], size=51)
    make_run("1", [])  # which has no other size
    stdout = run("tools/figures.py", "setting", "size", setup=PRINT_FIGURE).stdout
    assert stdout.splitlines() == [
        "SDBD;31.0;50.0;201.0;87.5",
        "SDBD + RFL (RCE, alpha 1);51.0;100.0;201.0;100.0",
        "SDBD;31.0;25.0;201.0;62.5",
        "SDBD + RFL (RCE, alpha 1);51.0;75.0;201.0;100.0",
    ]
    run("tools/figures.py", "setting", "feature", error="numeric setting 'feature'")


@pytest.mark.parametrize("is_official", [False, True])
def test_agreement_prints_correlations_with_the_published_accuracies(make_run, is_official):
    pytest.importorskip("matplotlib")
    for system, misclassified in {"1": [2, 3, 6], "5": [0, 2], "34": [0, 1, 2, 3]}.items():
        directory = make_run(system, misclassified)
        record = read_record(directory)
        record["dataset"] |= {"name": "device", "official": True} if is_official else {}
        write_record(directory, record)
    make_run("X3", [])  # which is not published
    make_run("25", [], epochs=3)  # another recipe
    unseen = split_cells(run("tools/figures.py", "agreement").stdout.splitlines()[-1])
    ours, theirs = np.array([25, 75, 50]), np.array([45.5, 49.7, 62.2])
    expected = ["unseen", "3", f"{np.corrcoef(ours, theirs)[0, 1]:.2f}", "0.50"]
    assert unseen == expected + ["19.3"] * is_official
    assert Path("figures/agreement.png").exists()
