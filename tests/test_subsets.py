"""Runs whose settings choose a part of the training clips."""

from pathlib import Path

from conftest import (
    DEVICE_DIRECTORY,
    add_setting,
    edit,
    fit,
    insert_before,
    make_tau,
    mark_official,
    read_fold,
    read_table,
    run,
)


def select_clips(fork, expression):
    """Add the setting `part`, under which `expression` gives the training clips."""
    add_setting(fork, "part: bool = False")
    edit(fork / "train.py", "BATCH_NORM_BATCHES = 4", "BATCH_NORM_BATCHES = 1")  # for speed
    insert_before(
        fork / "data.py", "return train + [", f"if settings.part:\n    train = {expression}"
    )


def test_seeds_that_draw_subsets_share_a_row_without_a_published_figure(fork):
    dataset = make_tau(DEVICE_DIRECTORY, 4, seconds=10)
    mark_official(fork, "device", read_fold(dataset))
    select_clips(fork, "train[settings.seed :: 2]")
    fit("1", dataset="device", root=fork)
    for seed in 0, 1:
        stderr = fit("1", "--part", f"--seed={seed}", dataset="device", root=fork).stderr
        assert "2 training clips" in stderr and "extracting" not in stderr
    rows = read_table(root=fork)
    assert [(row["seeds"], row["published_seen"]) for row in rows] == [("1", "63.2"), ("2", "")]
    stdout = run("evaluate.py", "--only=1", root=fork).stdout
    assert stdout.count("accuracy (%)") == 1 and "unofficial" not in stdout


def test_seeds_with_other_seen_clips_are_not_pooled(toy, fork):
    for name in "high-lyon-0-0", "low-lyon-1-0":
        (toy / f"audio/{name}-a.wav").rename(toy / f"audio/{name}-s4.wav")
        edit(toy / "evaluation_setup/fold1_train.csv", f"{name}-a", f"{name}-s4")
    select_clips(fork, '[clip for clip in train if clip.device == ["a", "s4"][settings.seed]]')
    for seed in 0, 1:
        fit("1", "--part", f"--seed={seed}", root=fork)
    assert [row["seeds"] for row in read_table(root=fork)] == ["1", "1"]
    stdout = run("evaluate.py", root=fork).stdout
    assert stdout.count("accuracy (%)") == 1 and "seed=0" in stdout and "seed=1" in stdout

    clip_table = Path("toy/training.csv")  # seed 1 trained on two of these eight
    clip_table.write_text((toy / "evaluation_setup/fold1_train.csv").read_text())
    (directory,) = Path("runs/toy").glob("*seed=1")
    (row,) = read_table("--ensemble", directory, f"--test={clip_table}", root=fork)
    assert row["overlap"].startswith("2 of 8") and row["unseen"] and not row["seen"]


def test_unseeded_subset_is_refused(fork):
    make_tau(Path("toy"), 40, seconds=0.1)
    select_clips(fork, "__import__('random').sample(train, 25)")
    fit("1", "--part", root=fork, error="settings.seed")
