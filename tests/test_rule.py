"""A run is reused or resumed only if its settings, data and project files are unchanged."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import (
    AS_TRAINED,
    DEVICE_DIRECTORY,
    FIRST_RUN,
    ROOT,
    SAMPLE_RATE,
    SECOND_RUN,
    TINY,
    TRAIN_CLIP,
    add_setting,
    append_code,
    call_at_epoch_start,
    edit,
    edit_rce_loss,
    find_run,
    fit,
    insert_before,
    interrupt_fit,
    is_reused,
    list_clips,
    make_tau,
    make_wave,
    read_fold,
    read_record,
    read_scores,
    read_stale_marks,
    read_table,
    run,
    wrap_function,
    write_clip_table,
)
from numpy.testing import assert_allclose, assert_array_equal

LISTS_BOTH_RUNS = rf"(?=.*{FIRST_RUN.name}(?!_v2))(?=.*{SECOND_RUN.name})"
NEW_LAYER = "original(*args, **kwargs).insert(0, nn.Dropout(0))"  # renumbers the stored weights


def scale_loss(fork, expression):
    insert_before(fork / "train.py", "return losses", f'losses["loss"] *= {expression}')


# What training reads: a path in the fork, the expression that reads it, and a writer.
PROJECT_FILES = {
    "config.json": (
        'float(open("config.json").read())',
        lambda path, value: path.write_text(f"{value}"),
    ),
    "runs/teacher/model.pt": (
        'torch.load("runs/teacher/model.pt")',
        lambda path, value: torch.save(value, path),
    ),
    "tools/weights.py": (
        '__import__("tools.weights").weights.FACTOR',
        lambda path, value: path.write_text(f"FACTOR = {value}"),
    ),
}


@pytest.mark.parametrize("name", PROJECT_FILES)
def test_edit_to_a_file_that_training_reads_makes_a_new_run(toy, fork, monkeypatch, name):
    monkeypatch.chdir(fork)
    expression, write_value = PROJECT_FILES[name]
    scale_loss(fork, expression)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    write_value(Path(name), 1.0)
    fit("1", dataset=toy, root=fork)
    assert is_reused("1", dataset=toy, root=fork)
    write_value(Path(name), 2.0)
    stderr = fit("1", dataset=toy, root=fork).stderr
    assert "beside" in stderr and Path(name).name in stderr
    assert sorted(row["stale"] for row in read_table(root=fork)) == ["no", "yes"]


def test_script_in_tools_that_patches_training_has_its_own_run(toy, fork, expected_scores):
    (fork / "tools/experiment.py").write_text(
        f"import sys\nsys.path.insert(0, {str(fork)!r})\n"
        "import train\ntrain.mixup = lambda x, *rest: x\ntrain.main()\n"
    )
    run("tools/experiment.py", "--system=34", "--dataset=toy", *TINY, AS_TRAINED, root=fork)
    experiment = find_run()
    assert read_record(experiment)["script"] == "tools/experiment.py"
    fit("34", AS_TRAINED, root=fork)
    (baseline,) = set(Path("runs").glob("*/34_*")) - {experiment}
    assert_array_equal(read_scores(baseline), expected_scores)
    assert not np.array_equal(read_scores(experiment), expected_scores)


def test_new_default_of_a_setting_added_under_keep_makes_a_new_run(trained, fork):
    add_setting(fork, "loss_factor: float = 1.0")
    scale_loss(fork, "settings.loss_factor")
    assert "epoch   2" not in fit("34", AS_TRAINED, "--keep", root=fork).stderr
    edit(fork / "systems.py", "loss_factor: float = 1.0", "loss_factor: float = 2.0")
    assert "epoch   2" in fit("34", AS_TRAINED, root=fork).stderr
    rows = read_table("--only=34", root=fork)
    (current,) = [row for row in rows if row["stale"] == "no"]
    assert current["loss_factor"] == "2.0" and Path(current["folder"]) != FIRST_RUN


def test_keep_lists_runs_of_several_code_versions_and_stops(trained, fork):
    edit(fork / "losses.py", "alpha * reverse", "2 * alpha * reverse")
    fit("34", AS_TRAINED, root=fork)
    renamed = re.sub(r"\breverse\b", "reverse_term", (ROOT / "losses.py").read_text())
    (fork / "losses.py").write_text(renamed)
    fit("34", AS_TRAINED, "--keep", root=fork, error=LISTS_BOTH_RUNS)
    assert read_stale_marks(root=fork) == {FIRST_RUN: "yes", SECOND_RUN: "yes"}
    SECOND_RUN.rename("experiment")
    fit("34", AS_TRAINED, "--keep", root=fork)
    assert read_stale_marks(root=fork) == {FIRST_RUN: "no"}


def test_edited_clip_table_with_wrong_paths_is_refused(toy):
    rows = read_fold(toy)
    write_clip_table("toy/list.csv", rows)
    fit("1", "--prepare", dataset="toy/list.csv")
    write_clip_table("toy/list.csv", [(f"wrong/{name}", *rest) for name, *rest in rows[1:]])
    fit("1", dataset="toy/list.csv", error="no clip was found")


def test_concurrent_overwrites_leave_a_finished_run(trained, fork):
    """Both processes reach the old run's removal, and process 1 continues after process 0 exits."""
    edit_rce_loss(fork)
    setup = f"""
import os, sys, time
def wait_for_file(path, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.01)
def signal_and_wait(own_path, awaited_path):
    if not os.path.exists(own_path):
        os.mkdir(own_path)
        wait_for_file(awaited_path)
def audit(event, arguments):
    if event in ("shutil.rmtree", "os.rename") and str(arguments[0]).endswith({FIRST_RUN.name!r}):
        signal_and_wait(f"removing-{{index}}", "exited-0" if index else "removing-1")
sys.addaudithook(audit)
""" + call_at_epoch_start('signal_and_wait(f"training-{index}", f"training-{1 - index}")')

    def overwrite(index):
        try:
            fit("34", AS_TRAINED, "--overwrite", root=fork, setup=f"index = {index}{setup}")
        finally:
            Path(f"exited-{index}").mkdir()
            Path(f"removing-{index}").mkdir(exist_ok=True)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(overwrite, index) for index in (0, 1)]
    assert list(Path("runs").glob("*/34_*/run.json"))
    assert [future.exception() for future in futures] == [None, None]
    assert set(read_stale_marks(root=fork).values()) == {"no"}


def test_long_test_clips_get_the_same_scores_from_training_and_prediction(toy):
    paths = list_clips(toy, "test")
    for index, path in enumerate(paths):
        sf.write(path, make_wave(path.name.split("-")[0], 50 + index, 2.5), SAMPLE_RATE)
    fit("1")
    lines = run("predict.py", "--system=1", *paths).stdout.splitlines()[1:]
    predicted = [float(line.split("\t")[2]) for line in lines]
    assert_allclose(predicted, read_scores(find_run("1")).max(axis=1), atol=2e-4)
    assert read_record(find_run("1"))["dataset"]["clip_frames"] == 250


def test_keep_without_an_earlier_run_trains(toy):
    assert "epoch   2" in fit("1", "--keep").stderr


def test_keep_stops_if_the_stored_weights_no_longer_load(trained, fork):
    wrap_function(fork / "models.py", "classifier", NEW_LAYER)
    fit("34", AS_TRAINED, "--keep", root=fork, error=FIRST_RUN.name)
    assert read_stale_marks(root=fork) == {FIRST_RUN: "yes"}


def test_kept_run_pools_with_the_code_that_it_was_kept_for(trained, fork):
    edit_rce_loss(fork)
    for option in "--keep", "--seed=1":
        fit("34", AS_TRAINED, option, root=fork)
    assert [(row["seed"], row["stale"]) for row in read_table("--only=34", root=fork)] == [
        ("0 1", "no")
    ]
    edit(fork / "losses.py", "reverse * alpha", "reverse * alpha * 1")
    assert [(row["seed"], row["stale"]) for row in read_table("--only=34", root=fork)] == [
        ("0 1", "yes")
    ]


def test_keep_features_accepts_matching_features_and_no_run(trained, fork):
    fit("34", "--prepare")  # writes the manifest
    shutil.rmtree("toy")
    edit(fork / "features.py", "RANGE_DB = 80", "RANGE_DB = 40 + 40")
    fit("34", "--epochs=1", root=fork, error="--keep-features")
    assert "beside" in fit("34", AS_TRAINED, "--keep-features", root=fork).stderr
    assert read_stale_marks(root=fork) == {FIRST_RUN: "yes", SECOND_RUN: "no"}
    edit(fork / "features.py", "RANGE_DB = 40 + 40", "RANGE_DB = 20")  # another fingerprint
    fit("34", "--keep-features", root=fork, error="sdbd")


def test_stored_source_predicts_for_an_incompatible_model(trained, fork):
    assert read_record(FIRST_RUN)["format"] == 5
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/*.py")]:
        assert (FIRST_RUN / "source" / path.relative_to(ROOT)).read_text() == path.read_text()
    arguments = ["--model", FIRST_RUN, f"toy/{TRAIN_CLIP}"]
    wrap_function(fork / "models.py", "classifier", NEW_LAYER)
    run("predict.py", *arguments, root=fork, error=r"python .*seed=0.source.predict\.py")
    stdout = run("predict.py", *arguments, root=FIRST_RUN / "source").stdout
    assert stdout == run("predict.py", *arguments).stdout


def test_stored_source_has_only_the_small_files_that_training_read(toy, fork):
    for name, size in ("small.bin", 10), ("large.bin", 2_000_000):
        (fork / name).write_bytes(bytes(size))
        scale_loss(fork, f'bool(open({str(fork / name)!r}, "rb").read())')
    fit("1", root=fork)
    assert [path.name for path in find_run("1").rglob("*.bin")] == ["small.bin"]


NEW_FUNCTION = "def my_function(x):\n    return x"
# Each edit is a file, the start of a line, and the code to insert before that line.
HARMLESS_EDITS = {
    "comments": [
        ("losses.py", "def rce_loss(", "# A comment."),
        ("features.py", "def lsmn(", "# A comment."),
        ("train.py", "return losses", "# A comment."),
    ],
    "rows": [("systems.py", '"X1":', '"new": Settings("sdbd", 51),')],
    "definitions": [
        ("features.py", "def lsmn(", NEW_FUNCTION),
        ("models.py", "def build(", "class MyLayer(nn.Module):\n    pass"),
        ("train.py", "def mixup(", f"MY_CONSTANT = 3\n{NEW_FUNCTION}"),
    ],
    "entries": [
        ("features.py", '"logmel":', '"new": lambda *arguments: 0,'),
        ("losses.py", '"rce":', '"new": bce_loss,'),
    ],
    "equality branch": [
        ("systems.py", "seed: int = 0", 'arch: str = "cnn"'),
        ("models.py", "return Network(", 'if settings.arch == "transformer":\n    return None'),
    ],
    "comparison branch": [
        ("systems.py", "seed: int = 0", "k: int = 0"),
        ("train.py", "return losses", "if settings.k > 0:\n    return None"),
    ],
    "scripts that only print": [
        ("evaluate.py", "def main(", "assert True"),
        ("predict.py", "def main(", "assert True"),
    ],
}


@pytest.mark.parametrize("kind", HARMLESS_EDITS)
def test_harmless_edit_keeps_runs_and_features_current(trained, fork, kind):
    for file, line_start, code in HARMLESS_EDITS[kind]:
        insert_before(fork / file, line_start, code)
    assert is_reused("34", AS_TRAINED, root=fork)
    assert "extracting" not in fit("34", "--prepare", root=fork).stderr
    assert [row["stale"] for row in read_table(root=fork)] == ["no"] * 3


def test_edit_to_unreached_code_makes_every_run_stale(trained, fork):
    edit_rce_loss(fork)  # which systems 1 and 25 never call
    assert [row["stale"] for row in read_table(root=fork)] == ["yes"] * 3
    result = run("evaluate.py", "--format=latex", root=fork)
    assert "stale" not in result.stdout and "runs/" not in result.stdout
    (line,) = result.stderr.splitlines()
    assert "1, 25, 34" in line and "losses.py" in line
    stderr = fit("1", AS_TRAINED, root=fork).stderr
    assert "beside" in stderr and "losses.py" in stderr and "extracting" not in stderr


def test_edit_to_support_counts_only_where_it_decides_the_training(trained, fork):
    compared = {"audio", "compiler", "datasets", "devices", "segments"}
    for path in fork.glob("support/*.py"):
        append_code(path, "assert True")
    stderr = run("evaluate.py", root=fork).stderr
    assert set(re.findall(r"support/(\w+)\.py", stderr)) == compared
    for name in compared:
        shutil.copy(ROOT / f"support/{name}.py", fork / "support")
    assert is_reused("34", AS_TRAINED, root=fork)


def test_edit_to_another_feature_extracts_again(trained, fork):
    wrap_function(fork / "features.py", "hpss", "original(*args, **kwargs)")
    assert "extracting" in fit("1", "--prepare", root=fork).stderr


def test_id_prefers_device_then_test_runs_then_fewest_overrides_then_current_code(trained, fork):
    def select_run(system="34"):
        return Path(read_table("--ensemble", system, root=fork)[0]["folder"])

    fit("5", "--validate", root=fork)
    fit("5", "--cosine", "--mixstyle", root=fork)
    assert "validate" not in select_run("5").name  # although it has fewer overrides
    edit_rce_loss(fork)
    fit("34", AS_TRAINED, "--alpha=0.5", root=fork)
    assert select_run() == FIRST_RUN  # although it is stale
    fit("34", AS_TRAINED, root=fork)
    assert select_run() == SECOND_RUN
    make_tau(DEVICE_DIRECTORY, 2, seconds=10)
    fit("34", "--alpha=0.5", "--batch-size=2", dataset="device", root=fork)
    assert select_run().parent.name == "device"


@pytest.mark.parametrize("difference", ["data", "code"])
def test_ambiguous_id_lists_the_run_directories(trained, fork, difference):
    if difference == "data":
        sf.write(f"toy/{TRAIN_CLIP}", make_wave("low", 77), SAMPLE_RATE)
        fit("34", AS_TRAINED, root=fork)
    else:
        edit_rce_loss(fork)
        fit("34", AS_TRAINED, root=fork)
        edit(fork / "losses.py", "reverse * alpha", "reverse * alpha * 1")  # now both are stale
    run("predict.py", "--system=34", f"toy/{TRAIN_CLIP}", root=fork, error=LISTS_BOTH_RUNS)


def test_reusing_a_run_on_moved_data_writes_nothing_to_it(trained):
    paths = sorted(FIRST_RUN.rglob("*"))
    Path("moved").mkdir()
    assert is_reused("34", AS_TRAINED, dataset=Path("toy").rename("moved/toy"))
    assert sorted(FIRST_RUN.rglob("*")) == paths


def test_keep_stops_if_load_audio_gives_other_values(trained, fork):
    wrap_function(fork / "features.py", "load_audio", "0.1 * original(*args, **kwargs)")
    fit("34", AS_TRAINED, "--keep", root=fork, error="other values")


def test_keep_prefers_a_finished_stale_run_to_a_current_checkpoint(trained, fork):
    edit_rce_loss(fork)
    interrupt_fit(2, "34", AS_TRAINED, root=fork)
    assert f"kept {FIRST_RUN}," in fit("34", AS_TRAINED, "--keep", root=fork).stderr


def test_resumed_run_keeps_the_checksum_of_a_file_that_it_read_earlier(toy, fork):
    Path("config.txt").write_text("1")
    insert_before(fork / "train.py", "scaler.update()", "epoch or open('config.txt').read()")
    interrupt_fit(1, "1", "--epochs=3", root=fork)
    setup = call_at_epoch_start("__import__('os').system('echo 2 > config.txt')")
    fit("1", "--epochs=3", root=fork, setup=setup)
    assert [row["stale"] for row in read_table(root=fork)] == ["yes"]


def test_file_with_a_future_modification_time_is_recorded(toy, fork):
    Path("config.txt").write_text("1")
    os.utime("config.txt", (2**31 - 1, 2**31 - 1))
    scale_loss(fork, "float(open('config.txt').read())")
    fit("1", root=fork)
    assert (find_run("1") / "source/outside/config.txt").read_text() == "1"


def test_option_can_set_a_setting_to_none(toy, fork):
    add_setting(fork, "clip: float | None = 1.0")
    fit("1", "--clip=None", root=fork)
    assert read_record(find_run("1"))["settings"]["clip"] is None
