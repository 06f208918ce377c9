"""Follow docs/coursework.md from top to bottom in a fork."""

import re
import shlex
import shutil
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import soundfile as sf
from conftest import CHECKOUT, SAMPLE_RATE, edit, make_tau, read_scores, read_weights
from launcher import launch


def apply_diff(diff):
    for hunk in re.split(r"(?m)^--- ", diff)[1:]:
        file, *lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        edit(Path(file.strip().split(",")[0]), old, new)


# A substitute for timm, whose models map one channel to (batch, channels, height, width).
TIMM = """from torch import nn
def create_model(name, pretrained, in_chans, num_classes, global_pool):
    return nn.Sequential(nn.Conv2d(in_chans, 4, 16, 16), nn.BatchNorm2d(4))
"""
CHECK_BACKBONES = """import torch, models, systems
model = models.build(systems.Settings(aux_loss="rce", backbone="any", width=0.02), 2, 2)
x = torch.randn(2, 2, 128, 128, requires_grad=True)
model(x)[1][0].sum().backward()
assert x.grad[:, 0].any() and not x.grad[:, 1].any()
"""


def expand_loop(line):
    """Return the commands of a shell loop, or else `line` alone."""
    loop = re.fullmatch(r"for (\w+) in (.*); do (.*); done", line)
    return [loop[3].replace(f"${loop[1]}", value) for value in loop[2].split()] if loop else [line]


def run_command(line):
    program, script, *arguments = shlex.split(line.replace("--seeds 3", "--seeds 2"), comments=True)
    return launch("tools/sweep.py" if program == "bash" else script, *arguments)


def write_recipe_inputs():
    demo = make_tau(Path("datasets/synthetic-demo"), 8, seconds=0.3)  # a tiny substitute
    edit(demo / "evaluation_setup/fold1_train.csv", "lyon-3-0-a", "lyon-3-0-b")
    (demo / "audio/low-lyon-3-0-a.wav").rename(demo / "audio/low-lyon-3-0-b.wav")
    for clip in sorted(demo.glob("audio/*")):
        scene, _, location, *_ = clip.name.split("-")
        class_directory = Path("my_scenes", "train" if int(location) < 1000 else "test")
        class_directory /= "other" if int(location) % 4 == 0 else scene  # three classes, not two
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, class_directory)
    shutil.copy(clip, demo / "audio/forest-north-0-0-a.wav")
    (responses := Path("datasets/cpjku_dcase23/datasets/dirs")).mkdir(parents=True)
    sf.write(responses / "one.wav", [0.5, 0.25], SAMPLE_RATE)
    Path("timm.py").write_text(TIMM)


def test_recipes_work_and_never_retrain_the_baseline(fork, monkeypatch):
    monkeypatch.chdir(fork)
    write_recipe_inputs()
    edit(Path("train.py"), "BATCH_NORM_BATCHES = 4", "BATCH_NORM_BATCHES = 1")  # for speed
    page = (CHECKOUT / "docs/coursework.md").read_text("utf-8")
    for language, block in re.findall(r"(?s)```(diff|bash|python)\n(.*?)```", page):
        assert not re.search("support|--keep|--overwrite", block)
        if language == "diff":
            apply_diff(block)
        elif language == "python":
            Path(block.split()[1]).write_text(block)  # its first line is its file name
            result = run_command(f"python {block.split()[1]}")
            assert result.returncode == 0, result.stderr
        else:
            for line in chain.from_iterable(map(expand_loop, block.splitlines())):
                if "figures.py" in line and not find_spec("matplotlib"):
                    continue
                result = run_command(line)
                assert result.returncode == 0, (line, result.stderr)
                assert "[stale]" not in result.stdout and "beside" not in result.stderr, line
    assert "other code" not in run_command("python evaluate.py").stderr
    scores = [read_scores(directory).tobytes() for directory in Path("runs").glob("*/*seed=0")]
    assert len(scores) == len(set(scores)) == 15  # every change had an effect
    assert "needs --validate" in run_command("bash run_all.sh --demo 34 --patience 2").stderr

    Path("check.py").write_text(CHECK_BACKBONES)
    assert run_command("python check.py").returncode == 0
    source = read_weights(Path("runs/synthetic-demo/34_epochs=12_lr=0.001_width=0.08_seed=0"))
    tuned = read_weights(next(Path("runs/my_scenes").iterdir()))
    assert len(tuned["classifier.6.bias"]) == 3
    assert all(tuned[key].equal(source[key]) for key in source if "classifier" not in key)

    tables = run_command("python evaluate.py").stdout
    ignored = shutil.ignore_patterns("model.pt", "cache", "datasets")
    monkeypatch.chdir(shutil.copytree(fork, fork.parent / "handed_in", ignore=ignored))
    assert run_command("python evaluate.py").stdout == tables
