"""Files that releases 1.0.0 to 4.0.0 stored still open. Never regenerate tests/format*."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    CHECKOUT,
    edit,
    edit_rce_loss,
    find_run,
    fit,
    insert_before,
    interrupt_fit,
    make_tau,
    read_record,
    read_scores,
    read_table,
    run,
)
from numpy.testing import assert_allclose, assert_array_equal

STORED_OPTIONS = ["--epochs=30", "--width=0.03", "--precision=fp32"]
FINISHED_RUN, INTERRUPTED_RUN = (
    Path(f"runs/toy/34_epochs=30_lr=0.01_width=0.03_precision=fp32_seed={seed}") for seed in (0, 1)
)
TEST_CLIP = "toy/audio/high-lyon-1000-0-a.wav"


def copy_format(version):
    """Copy a finished seed 0, a seed 1 with a checkpoint after epoch 20, and their cache."""
    shutil.copytree(CHECKOUT / f"tests/format{version}", ".", dirs_exist_ok=True)


def assert_predicts_stored_scores(run_directory):
    result = run("predict.py", "--model", run_directory / "model.pt", TEST_CLIP)
    expected = read_scores(run_directory)[0].max()
    assert float(result.stdout.split()[-1]) == pytest.approx(expected, abs=0.01)
    return result


def test_format_1_opens_and_can_be_kept(toy):
    directory = Path("runs/toy/34_epochs=60_lr=0.01_width=0.03_seed=0")
    shutil.copytree(CHECKOUT / "tests/format1", directory)
    assert [(row["seen"], row["stale"]) for row in read_table("--system=34")] == [("100.00", "yes")]
    assert "model.pt" in assert_predicts_stored_scores(directory).stderr  # it has no fingerprint
    fit("34", "--epochs=60", "--width=0.03", "--keep")
    assert [(row["seen"], row["stale"]) for row in read_table()] == [("100.00", "no")]
    assert read_record(directory) == read_record(CHECKOUT / "tests/format1")


def test_format_1_checkpoint_resumes_with_keep(toy):
    fit("34", "--epochs=9", "--runs=uninterrupted")
    interrupt_fit(5, "34", "--epochs=9")
    directory, example = find_run(), read_record(CHECKOUT / "tests/format1")
    new = torch.load(directory / "checkpoint.pt", weights_only=True)
    old = {"format": 1, "system": "34", "code": example["code"], "history": new["history"]}
    for section in "settings", "dataset":
        old[section] = {key: new[section][key] for key in example[section]}
    old["state"] = {"model": new["state"]["model"], "scaler": {}}
    old["state"]["adam"] = new["state"]["optimizer"]["state"]
    shutil.rmtree(directory)
    directory.mkdir()
    torch.save(old, directory / "checkpoint.pt")
    fit("34", "--epochs=9", "--keep")
    assert read_record(directory)["history"][:5] == old["history"]
    assert_array_equal(read_scores(directory), read_scores(find_run("34", "uninterrupted")))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_run_opens_and_its_fingerprint_guards_prediction(version, fork):
    copy_format(version)
    (row,) = read_table("--system=34")
    assert (row["seen"], row["unseen"]) == ("75.00", "50.00")
    make_tau(Path("toy"), 4)
    assert not assert_predicts_stored_scores(FINISHED_RUN).stderr
    (row,) = read_table("--only=34", "--test=toy")
    assert bool(row["overlap"]) == (version == 2)  # format 2 does not list its training clips
    edit(fork / "features.py", "RANGE_DB = 80", "RANGE_DB = 60")
    run("predict.py", "--model", FINISHED_RUN, TEST_CLIP, root=fork, error=r"model\.pt")


@pytest.mark.parametrize("version", [2, 3, 4])
def test_keep_accepts_a_stored_run_checkpoint_and_cache(version):
    copy_format(version)
    if version == 2:
        fit("34", *STORED_OPTIONS, "--seed=1", dataset="/data/toy", error="--keep")
    for seed, expected in (0, "is finished"), (1, "resuming after epoch 20"):
        options = [*STORED_OPTIONS, f"--seed={seed}", "--keep"]
        result = fit("34", *options, dataset="/data/toy", root=CHECKOUT)
        assert expected in result.stderr
    assert [(row["seeds"], row["stale"]) for row in read_table(root=CHECKOUT)] == [("2", "no")]
    with np.load("scores_once_resumed.npz") as expected:  # by that release, on another host
        assert_allclose(read_scores(INTERRUPTED_RUN), expected["scores"], atol=0.02)
    assert "epoch   2" in fit("5", dataset="/data/toy").stderr  # the cache needs no second --keep


@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_run_stays_beside_a_new_one_without_keep(version, fork):
    copy_format(version)
    make_tau(Path("toy"), 4)
    edit_rce_loss(fork)
    assert "beside" in fit("34", *STORED_OPTIONS, root=fork).stderr
    new, old = sorted(read_table(root=fork), key=lambda row: row["stale"])
    assert (old["stale"], new["stale"], old["data"]) == ("yes", "no", new["data"])
    assert read_record(Path(old["folder"]))["format"] == version


def test_format_4_cache_needs_no_keep_and_its_variables_are_restored(fork):
    copy_format(4)
    assert "extracting" not in fit("5", dataset="/data/toy").stderr
    checkpoint = torch.load(INTERRUPTED_RUN / "checkpoint.pt", weights_only=True)
    rng = np.random.default_rng(5)
    checkpoint["variables"] = {"count": 7, "curves": {"loss": [1, 2]}, "gains": [3.0]}
    checkpoint["variables"] |= {"rngs": [rng.bit_generator.state]}
    torch.save(checkpoint, INTERRUPTED_RUN / "checkpoint.pt")
    code = "count, curves, gains, rngs = 0, {'loss': []}, np.zeros(1), [np.random.default_rng()]"
    insert_before(fork / "train.py", "scaler = ", code)
    report = "print(count, curves, repr(gains), rngs[0].random())"
    insert_before(fork / "train.py", "return model\n", report)
    result = fit("34", *STORED_OPTIONS, "--seed=1", "--keep", dataset="/data/toy", root=fork)
    assert result.stdout.startswith(f"7 {{'loss': [1, 2]}} array([3.]) {rng.random()}")
