"""Follow docs/coursework.md from top to bottom in a fork."""

import re
import shlex
import shutil
from pathlib import Path

import soundfile as sf
from conftest import ROOT, SAMPLE_RATE, edit, make_tau, make_wave, read_scores
from launcher import launch


def apply_diff(diff):
    for hunk in re.split(r"(?m)^--- ", diff)[1:]:
        file, *lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        edit(Path(file.strip().split(",")[0]), old, new)


def run_command(line):
    program, script, *arguments = shlex.split(line.replace("--seeds 3", "--seeds 2"), comments=True)
    return launch("tools/sweep.py" if program == "bash" else script, *arguments)


def write_recipe_inputs():
    demo = make_tau(Path("datasets/synthetic-demo"), 4, seconds=0.3)  # a tiny substitute
    edit(demo / "evaluation_setup/fold1_train.csv", "lyon-3-0-a", "lyon-3-0-b")
    (demo / "audio/low-lyon-3-0-a.wav").rename(demo / "audio/low-lyon-3-0-b.wav")
    for clip in sorted(demo.glob("audio/*")):
        scene, _, location, *_ = clip.name.split("-")
        class_directory = Path("my_scenes", "train" if int(location) < 1000 else "test", scene)
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, class_directory)
    shutil.copy(clip, demo / "audio/forest-north-0-0-a.wav")
    for path, wave in {
        Path("my_phone/low/1.wav"): make_wave("low", 77),
        Path("datasets/cpjku_dcase23/datasets/dirs/one.wav"): [0.5, 0.25],
    }.items():
        path.parent.mkdir(parents=True)
        sf.write(path, wave, SAMPLE_RATE)


def test_recipes_work_and_never_retrain_the_baseline(fork, monkeypatch):
    monkeypatch.chdir(fork)
    write_recipe_inputs()
    edit(Path("train.py"), "BATCH_NORM_BATCHES = 20", "BATCH_NORM_BATCHES = 1")  # for speed
    page = (ROOT / "docs/coursework.md").read_text("utf-8")
    for language, block in re.findall(r"(?s)```(diff|bash|python)\n(.*?)```", page):
        assert not re.search("support|--keep|--overwrite", block)
        if language == "diff":
            apply_diff(block)
        elif language == "python":
            Path(block.split()[1]).write_text(block)  # its first line is its file name
            result = run_command(f"python {block.split()[1]}")
            assert result.returncode == 0, result.stderr
        else:
            for line in block.splitlines():
                result = run_command(line)
                assert result.returncode == 0, (line, result.stderr)
                assert "[stale]" not in result.stdout and "beside" not in result.stderr, line
    assert "[stale]" not in run_command("python evaluate.py").stdout
    scores = [read_scores(directory).tobytes() for directory in Path("runs").glob("*/*seed=0")]
    assert len(scores) == len(set(scores)) == 14  # every change had an effect
    assert "needs --validate" in run_command("bash run_all.sh --demo 34 --patience 2").stderr
