"""Processes that are killed, interrupted, edited, concurrent, or out of disk space or memory."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import (
    AS_TRAINED,
    FIRST_RUN,
    ROOT,
    TINY,
    call_at_epoch_start,
    call_before_rename,
    edit,
    find_run,
    fit,
    posix,
    read_scores,
    read_stale_marks,
    run,
    simulate_full_disk,
    wrap_function,
)
from launcher import get_environment, launch
from numpy.testing import assert_array_equal

OPTIONS = [AS_TRAINED, "--save-every=0"]
ENDLESS = ["--dataset=toy", *TINY, "--epochs=999999"]
KILL = "import os; os.kill(os.getpid(), 9)"


def start_until(line_start, *command, **options):
    """Start a real process, and return it once a line of its stderr starts with `line_start`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, text=True, env=get_environment(), **pipes, **options)
    assert any(line.startswith(line_start) for line in process.stderr)
    return process


def test_kills_do_not_change_the_result(toy, expected_scores):
    for setup in [
        call_before_rename(".f16", KILL),
        call_before_rename("checkpoint.pt", KILL),
        call_at_epoch_start(f"if epoch == 7: {KILL}"),
        call_before_rename("run.json", KILL),
    ]:
        arguments = ["--system=34", "--dataset=toy", *TINY, *OPTIONS]
        assert abs(launch(ROOT / "train.py", *arguments, setup=setup).returncode) == 9
    assert "resuming after epoch 20" in fit("34", *OPTIONS).stderr
    (record_path,) = Path("runs").glob("*/*/run.json")
    assert_array_equal(read_scores(record_path.parent), expected_scores)


def test_concurrent_processes_share_the_cache(toy, expected_scores):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: fit("34", *OPTIONS), range(2)))
    run_directories = list(Path("runs").glob("*/34_*"))
    assert len(run_directories) in (1, 2) and len(list(Path("cache").glob("*.f16*"))) == 1
    for directory in run_directories:
        assert_array_equal(read_scores(directory), expected_scores)


@posix
@pytest.mark.parametrize("script, system", [("train.py", "--system=9"), ("tools/sweep.py", "9")])
def test_ctrl_c_leaves_no_worker_and_no_traceback(toy, script, system):
    def restore_sigint():  # a background job inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, ROOT / script, system, *ENDLESS]
    process = start_until("extracting", *command, start_new_session=True, preexec_fn=restore_sigint)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.1)  # the workers are starting
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.communicate(timeout=120)[1]  # returns once no worker holds the pipes
    assert process.returncode == 130 and "Traceback" not in stderr
    assert stderr.count("Interrupted") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a parent-death signal")
def test_killing_run_all_ends_its_training_and_workers(toy, fork):
    block = 'print("in worker", file=__import__("sys").stderr) or __import__("time").sleep(300)'
    in_worker = '__import__("multiprocessing").parent_process()'
    expression = f"({block}) if {in_worker} else original(*args, **kwargs)"
    wrap_function(fork / "features.py", "load_audio", expression)
    process = start_until("in worker", "bash", fork / "run_all.sh", "1", *ENDLESS)
    process.kill()
    process.communicate(timeout=120)  # returns once no descendant holds the pipes
    assert not list(Path().rglob("run.json"))


def test_same_command_continues_after_a_full_disk(toy, expected_scores):
    for suffix in ".f16", "checkpoint.pt", "scores.npz", "run.json":
        fit("34", *OPTIONS, setup=simulate_full_disk(suffix), error="disk is full")
    fit("34", *OPTIONS)
    assert_array_equal(read_scores(find_run()), expected_scores)


@pytest.mark.parametrize(
    "statement",
    [
        "import torch; raise torch.OutOfMemoryError('CUDA out of memory. Tried to...')",
        "import torch; torch.empty(2**60, dtype=torch.uint8)",
        "numpy.empty(2**60, numpy.uint8)",
    ],
)
def test_out_of_memory_names_the_batch_size(trained, statement):
    fit("1", setup=call_at_epoch_start(statement), error="memory.*--batch-size")


def build_edit_statement(path, old, new):
    """Return a statement that edits `path` from inside the running process."""
    file = f"__import__('pathlib').Path({str(path)!r})"
    return f"{file}.write_text({file}.read_text().replace({old!r}, {new!r}))"


def test_feature_is_never_stored_under_code_that_did_not_extract_it(toy, fork):
    statement = build_edit_statement(fork / "features.py", "RANGE_DB = 80", "RANGE_DB = 20")
    setup = f"""
from multiprocessing.process import BaseProcess
def start_worker(self, start=BaseProcess.start):
    {statement}
    start(self)
BaseProcess.start = start_worker
"""
    fit("34", root=fork, setup=setup, error="feature")
    assert not list(Path().rglob("*.f16")) and not list(Path().rglob("run.json"))


def test_run_records_the_code_that_it_started_with(toy, fork):
    statement = build_edit_statement(fork / "losses.py", "+ alpha * reverse", "")
    fit("34", AS_TRAINED, root=fork, setup=call_before_rename(".f16", statement))
    assert (FIRST_RUN / "source/losses.py").read_text() == (ROOT / "losses.py").read_text()
    assert read_stale_marks(root=fork) == {FIRST_RUN: "yes"}


def test_sweep_continues_after_a_failure_and_names_it(toy, fork):
    edit(fork / "losses.py", "p = logits.sigmoid()", "p = logits.sigmoid() / 0")
    result = run("tools/sweep.py", "28", "--dataset", "toy", "34", *TINY, root=fork, error="28")
    assert "28" in result.stderr.splitlines()[-1] and "2 runs left" in result.stderr
    assert "train.py --system 34 --dataset toy" in result.stderr
    assert result.stdout.count("Seen device") == 1 and "Seen device" not in result.stderr
    assert [line[:2] for line in result.stdout.splitlines() if line[:1].isdigit()] == ["34"]


def test_compilation_line_can_be_deleted(toy, fork, expected_scores):
    lines = (fork / "train.py").read_text().splitlines(keepends=True)
    remaining = [line for line in lines if "= compiler." not in line]
    assert len(remaining) == len(lines) - 1
    (fork / "train.py").write_text("".join(remaining))
    fit("34", AS_TRAINED, root=fork)
    assert_array_equal(read_scores(find_run()), expected_scores)


@posix
def test_run_all_says_how_to_get_python_3_15(fork, monkeypatch):
    Path("old").mkdir()
    for name in "python", "python3", "python3.15":
        Path("old", name).write_text("#!/bin/sh\nexit 1\n")
        Path("old", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("old").resolve()), prepend=os.pathsep)
    result = subprocess.run(["sh", fork / "run_all.sh", "--demo"], capture_output=True, text=True)
    assert result.returncode == 1 and "uv venv" in result.stderr and not (fork / ".venv").exists()
