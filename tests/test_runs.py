"""train.py always trains, and the sweep reuses a run with the same settings, data and code."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile as sf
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
    make_city,
    make_tau,
    make_wave,
    read_record,
    read_scores,
    read_stale_marks,
    read_table,
    run,
    simulate_full_disk,
    sweep,
    wrap_function,
)
from launcher import get_environment
from numpy.testing import assert_array_equal


@pytest.fixture
def edited(trained, fork):
    """A fork whose RCE loss was edited after the runs had finished."""
    edit_rce_loss(fork)
    return fork


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_edit_trains_beside_the_old_run_and_undo_restores_it(edited):
    files = read_files(FIRST_RUN)
    stderr = fit("34", AS_TRAINED, root=edited).stderr
    assert "beside" in stderr and str(FIRST_RUN) in stderr
    assert read_stale_marks(root=edited) == {FIRST_RUN: "yes", SECOND_RUN: "no"}
    assert "reverse * alpha" in (SECOND_RUN / "source/losses.py").read_text()
    row = read_table("--compare", FIRST_RUN, "34", root=edited)[0]
    assert row["second_folder"] == str(SECOND_RUN)
    lines = run("evaluate.py", root=edited).stdout.splitlines()
    (marked,) = [line for line in lines if "[stale]" in line and "runs" in line]
    assert f"{FIRST_RUN} " in marked  # systems 1 and 25 are stale too, but have one version

    for option in "--keep", "--overwrite":  # with a current run, neither has any effect
        assert is_reused("34", AS_TRAINED, option, root=edited)
    assert read_files(FIRST_RUN) == files

    edit(edited / "losses.py", "reverse * alpha", "alpha * reverse")
    assert is_reused("34", AS_TRAINED, root=edited)
    stderr = run("predict.py", "--system=34", f"toy/{TRAIN_CLIP}", root=edited).stderr
    assert str(FIRST_RUN) in stderr and str(SECOND_RUN) not in stderr
    assert read_stale_marks(root=edited) == {FIRST_RUN: "no", SECOND_RUN: "yes"}


def test_seeds_of_different_code_are_never_pooled(edited):
    fit("34", AS_TRAINED, "--seed=1", root=edited)
    assert sorted(row["seed"] for row in read_table("--only=34", root=edited)) == ["0", "1"]
    edit(edited / "losses.py", "reverse * alpha", "reverse * alpha * 1")  # now both are stale
    assert sorted(row["seed"] for row in read_table("--only=34", root=edited)) == ["0", "1"]
    shutil.copytree("runs", "bob")
    assert [row["seeds"] for row in read_table("--only=34", "--runs", "runs", "bob")] == ["1"] * 4


def test_keep_accepts_a_stale_run_permanently(edited):
    assert "epoch   2" not in fit("34", AS_TRAINED, "--keep", root=edited).stderr
    assert is_reused("34", AS_TRAINED, root=edited)
    assert read_stale_marks(root=edited) == {FIRST_RUN: "no"}


def test_stale_checkpoint_resumes_only_with_keep(toy, fork):
    interrupt_fit(1, root=fork)
    edit_rce_loss(fork)
    shutil.copytree("runs", "kept")
    assert "resuming" not in fit(root=fork).stderr and list(Path("runs").rglob("checkpoint.pt"))
    assert "resuming after epoch 1" in fit("34", "--keep", "--runs=kept", root=fork).stderr


def test_sweep_overwrites_only_a_stale_or_damaged_run(trained, fork):
    (find_run("25") / "model.pt").write_bytes(b"half")
    records = {system: read_record(find_run(system)) for system in ("1", "25", "34")}
    for system in "1", "25":
        sweep(system, AS_TRAINED, "--overwrite", root=fork)
    edit_rce_loss(fork)
    fit("34", AS_TRAINED, "--overwrite", root=fork)
    assert [system for system in records if read_record(find_run(system)) == records[system]] == [
        "1"
    ]
    assert read_stale_marks(root=fork) == {FIRST_RUN: "no"}


def test_overwritten_run_survives_a_full_disk(edited):
    files, options = read_files(FIRST_RUN), [AS_TRAINED, "--overwrite", "--save-every=0"]
    for name in "model.pt", "run.json":
        fit("34", *options, root=edited, setup=simulate_full_disk(name), error="disk is full")
        assert read_files(FIRST_RUN) == files
    fit("34", *options, root=edited)
    assert find_run() == FIRST_RUN and read_files(FIRST_RUN) != files


def test_run_without_a_model_is_superseded(trained):
    (FIRST_RUN / "model.pt").unlink()
    fit("34", AS_TRAINED)
    marks = read_stale_marks()
    assert [directory for directory in marks if marks[directory] == "no"] == [SECOND_RUN]


def test_edited_row_is_another_run(trained, fork):
    row = '"34": Settings("sdbd", 201, aux_loss="rce", alpha='
    edit(fork / "systems.py", f"{row}1.0", f"{row}0.5")
    fit("34", AS_TRAINED, "--overwrite", root=fork)
    assert read_stale_marks(root=fork) == {FIRST_RUN: "yes", SECOND_RUN: "no"}


def test_run_follows_the_bytes_of_its_data(trained):
    Path("moved").mkdir()
    dataset = Path("toy").rename("moved/toy")
    assert is_reused("34", AS_TRAINED, dataset=dataset)
    original = (dataset / TRAIN_CLIP).read_bytes()
    sf.write(dataset / TRAIN_CLIP, make_wave("low", 77), SAMPLE_RATE)
    assert "beside" in fit("34", AS_TRAINED, "--keep", dataset=dataset).stderr
    assert read_stale_marks(f"--dataset={dataset}") == {SECOND_RUN: "no"}
    lines = run("evaluate.py", "--only=34").stdout.splitlines()
    assert len({line for line in lines if re.search(r"trained 20\d\d-.*\(%\)", line)}) == 2
    (dataset / TRAIN_CLIP).write_bytes(original)
    assert is_reused("34", AS_TRAINED, dataset=dataset)


def test_datasets_with_one_name_have_separate_runs():
    for parent, clip_count in ("a", 2), ("b", 4), ("c", 6):
        make_tau(Path(parent, "toy"), clip_count)
    fit("1", dataset="a/toy")
    fit("1", "--overwrite", dataset="b/toy")
    assert [row["stale"] for row in read_table()] == ["no", "no"]
    command = ["predict.py", "--system=1", f"b/toy/{TRAIN_CLIP}"]
    assert "_v2" in run(*command, "--dataset=b/toy").stderr
    run(*command, error="seed=0_v2")
    run(*command, "--dataset=c/toy", error="c.toy")


def test_sweep_announces_retraining_and_skips_current_runs(edited):
    fit("1", AS_TRAINED, "--keep", root=edited)
    stderr = run(
        "tools/sweep.py", "1", "34", "--dataset=toy", *TINY, AS_TRAINED, root=edited
    ).stderr
    assert "--keep" in stderr[: stderr.index("runs left")]
    assert "skipping the finished runs of 1; `python train.py`" in stderr
    assert stderr.count("train.py --system") == stderr.count("train.py --system 34") == 1


def test_copied_script_and_its_imports_identify_a_run(trained, fork):
    (fork / "third_party").mkdir()
    (fork / "third_party/trick.py").write_text("FACTOR = 2\n")
    script = Path(shutil.copy(fork / "train.py", fork / "train_mine.py"))
    append_code(script, f"import sys\nsys.path.append({str(fork / 'third_party')!r})\nimport trick")
    insert_before(script, "return losses", 'losses["loss"] *= trick.FACTOR')
    command = [script, "--system=34", "--dataset=toy", *TINY]
    assert "train_mine.py" in run(*command).stdout
    assert "[stale]" not in run("evaluate.py", root=fork).stdout
    edit(fork / "third_party/trick.py", "2", "3")
    assert "beside" in run(*command).stderr and len(list(Path("runs").glob("*/34_*"))) == 3


def test_file_that_a_feature_reads_is_part_of_the_feature(toy, fork):
    gain_path = Path("gain.txt").resolve()
    scaled = f"original(args[0] * np.loadtxt({str(gain_path)!r}), *args[1:])"
    wrap_function(fork / "features.py", "prepare_clip", scaled)
    for gain in "1", "0.1":
        gain_path.write_text(gain)
        stderr = fit("1", root=fork).stderr
        assert "extracting" in stderr and "epoch   2" in stderr
    assert sorted(row["stale"] for row in read_table(root=fork)) == ["no", "yes"]


def test_edit_to_load_audio_cannot_mislead_prediction(toy, fork):
    wrap_function(fork / "features.py", "load_audio", "original(*args, **kwargs) / 8")
    fit("1", root=fork)
    assert not run(
        "predict.py", "--system=1", toy / TRAIN_CLIP, root=fork, error="prepare_clip"
    ).stdout


def test_sweep_prints_its_table_after_the_dataset_has_moved(trained):
    Path("toy").rename("moved")
    result = run("tools/sweep.py", "34", "--dataset=moved", *TINY, AS_TRAINED)
    assert "train.py --system" not in result.stderr and "SDBD 201 + RFL" in result.stdout


def test_train_py_trains_again_and_the_newest_run_counts(trained):
    patch = "import torch; torch.optim.Adam = torch.optim.AdamW"
    stderr = fit("34", AS_TRAINED, setup=patch).stderr  # a change that no analysis sees
    assert stderr.count(f"{FIRST_RUN}, which seems to be equal") == 1 and "epoch  20" in stderr
    assert read_stale_marks() == {SECOND_RUN: "no"}
    assert str(SECOND_RUN) in run("predict.py", "--system=34", f"toy/{TRAIN_CLIP}").stderr
    assert f"{SECOND_RUN} is finished" in fit("34", AS_TRAINED, "--keep").stderr

    interrupt_fit(2, "34", AS_TRAINED)
    assert "resuming after epoch 2" in fit("34", AS_TRAINED, "--overwrite").stderr
    assert set(Path("runs/toy").glob("34_*")) == {FIRST_RUN, SECOND_RUN}
    assert_array_equal(read_scores(SECOND_RUN), read_scores(FIRST_RUN))


def test_resuming_on_the_second_tau_set_does_not_repeat_the_first():
    make_tau(DEVICE_DIRECTORY, 2, seconds=10)
    make_city()
    command = ["train.py", "--system=1", *TINY, "--width=0.02", "--save-every=0"]
    run(*command, "--dataset=device")
    interrupt_fit(1, "1", "--width=0.02", dataset="city")
    stderr = run(*command).stderr
    assert "is finished" in stderr and "resuming after epoch 1" in stderr
    assert len(list(Path("runs").glob("*/*"))) == 2
    assert run(*command).stderr.count("seems to be equal") == 2


def test_notebook_has_its_own_row_even_if_it_runs_train_py(toy):
    setup = "import sys; sys.orig_argv = ['python', '-m', 'ipykernel_launcher', '-f', 'k.json']"
    fit("1", setup=setup)  # as %run does
    assert not is_reused("1")
    assert {row["changed"].endswith("notebook") for row in read_table()} == {False, True}


def test_python_m_train_counts_as_train_py(trained):
    command = [sys.executable, "-X", "utf8", "-m", "train", "--system=34", "--dataset=toy", *TINY]
    environment = get_environment() | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([*command, AS_TRAINED, "--keep"], env=environment, capture_output=True)
    assert b"is finished" in result.stderr


def test_another_script_resumes_only_under_the_same_arguments(toy, fork):
    (fork / "mine.py").write_text(
        "import sys, train\ntrain.run_script(lambda: train.main(sys.argv[2:]))"
    )
    options = ["--system=1", "--dataset=toy", *TINY, "--save-every=0"]
    setup = call_at_epoch_start("if epoch == 1: raise KeyboardInterrupt")
    run("mine.py", "gain=1", *options, root=fork, setup=setup, error="Interrupted")
    stderr = run("mine.py", "gain=2", *options, root=fork).stderr
    assert "other arguments" in stderr and "resuming" not in stderr
    assert "resuming" in run("mine.py", "gain=1", *options, root=fork).stderr


def test_long_value_is_shortened_in_the_directory_name(toy, fork):
    add_setting(fork, 'source: str = ""')
    for parent in "ab":
        fit("1", f"--source=/{parent}/{'directory/' * 40}model.pt", root=fork)
    names = [path.name for path in Path("runs/toy").iterdir()]
    assert all(re.search(r"_source=[\w.-]{,32}_seed=0$", name) for name in names)
    assert len(names) == len(read_table(root=fork)) == 2
