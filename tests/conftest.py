"""Datasets, commands and forks. The tests use only commands, documented files and public names."""

import atexit
import csv
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import textwrap
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch
from launcher import CHECKOUT, launch

# Commands run from this copy of the checkout, in which a short run recomputes BN on 4 batches
# and not on 20. That halves the time of a tiny run. Tests must not edit it.
ROOT = Path(tempfile.mkdtemp(prefix="robust-asc-")).resolve()
SAMPLE_RATE = 44100
CLASS_BANDS_HZ = {"high": (3000, 12000), "low": (100, 2000)}
TINY = ["--width", "0.06", "--epochs", "2", "--lr", "0.01"]
AS_TRAINED = "--epochs=20"  # with TINY, the settings of the `trained` fixture's runs
FIRST_RUN = Path("runs/toy/34_epochs=20_lr=0.01_width=0.06_seed=0")
SECOND_RUN = Path(f"{FIRST_RUN}_v2")
TRAIN_CLIP = "audio/low-lyon-3-0-a.wav"
DEVICE_DIRECTORY = Path("datasets/TAU-urban-acoustic-scenes-2020-mobile-development")
CITY_DIRECTORY = Path("datasets/TAU-urban-acoustic-scenes-2019-development")
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, links and bash")

torch.set_num_threads(1)  # as in the launched processes


def make_wave(label, seed, seconds=1.0, sample_rate=SAMPLE_RATE):
    """Return bursts of noise in the class's band, over faint white noise."""
    t = np.arange(int(seconds * sample_rate)) / sample_rate
    noise = np.random.default_rng(seed).normal(0, 0.002, len(t))
    hz, (low, high) = np.fft.rfftfreq(len(t), 1 / sample_rate), CLASS_BANDS_HZ[label]
    band = np.fft.irfft(np.fft.rfft(noise) * (low < hz) * (hz < high), len(t))
    return (noise + 20 * band * (t % 0.4 < 0.15)).astype("f4")


def make_tau(root, train_clips=8, seconds=1.0, sample_rate=SAMPLE_RATE):
    """Write a dataset that trains on device a, and tests four clips on a and four on s4 (-6 dB)."""
    (root / "audio").mkdir(parents=True)
    (root / "evaluation_setup").mkdir()
    for split, locations in {"train": range(train_clips), "evaluate": range(1000, 1008)}.items():
        lines = ["filename\tscene_label"]
        for location in locations:
            label, is_unseen = list(CLASS_BANDS_HZ)[location % 2], location >= 1004
            name = f"audio/{label}-lyon-{location}-0-{'s4' if is_unseen else 'a'}.wav"
            wave = make_wave(label, location, seconds, sample_rate) / (1 + is_unseen)
            sf.write(root / name, wave, sample_rate)
            lines.append(f"{name}\t{label}")
        (root / f"evaluation_setup/fold1_{split}.csv").write_text("\n".join(lines) + "\n")
    return root


def make_city():
    """Write a small Multi-City at 48 kHz. Return its (name, label, split) rows."""
    (CITY_DIRECTORY / "audio").mkdir(parents=True)
    rows = []
    for label in CLASS_BANDS_HZ:
        for index, city in enumerate(["lisbon"] * 2 + ["lyon"] * 4):
            location = index + 10 * (label == "low")
            name = f"audio/{label}-{city}-{location}-0-a.wav"
            sf.write(CITY_DIRECTORY / name, make_wave(label, location, 10, 48000), 48000)
            rows.append((name, label, "train" if index in (2, 4) else "test"))
    lines = ["filename\tscene_label", *(f"{name}\t{label}" for name, label, _ in rows)]
    (CITY_DIRECTORY / "meta.csv").write_text("\n".join(lines))
    return rows


def read_fold(root):
    """Return the (name, label, split) rows of a dataset in TAU's layout, sorted in each split."""
    rows = []
    for split, suffix in ("train", "train"), ("test", "evaluate"):
        lines = Path(root, f"evaluation_setup/fold1_{suffix}.csv").read_text().splitlines()[1:]
        rows += [(*line.split("\t"), split) for line in sorted(lines)]
    return rows


def list_clips(root, split):
    return [Path(root, row[0]) for row in read_fold(root) if row[2] == split]


def write_clip_table(path, rows, header="filename,scene_label,split"):
    Path(path).write_text("\n".join([header, *map(",".join, rows)]), "utf-8")


def run(script, *arguments, root=ROOT, setup="", error=None):
    """Launch `root / script` and assert that it succeeds. With `error`, assert instead that it
    fails without a traceback, and that the regular expression `error` matches its message."""
    result = launch(root / script, *arguments, setup=setup)
    if error is None:
        assert result.returncode == 0, result.stderr
    else:
        assert result.returncode != 0 and "Traceback" not in result.stderr, result.stderr
        message = result.stderr.split("error:", 1)[-1]
        assert re.search(error, message, re.IGNORECASE | re.DOTALL), result.stderr
    return result


def fit(system="34", *options, dataset="toy", **keywords):
    """Run train.py with a tiny network. `keywords` are those of `run`."""
    return run("train.py", "--system", system, "--dataset", dataset, *TINY, *options, **keywords)


def sweep(system="34", *options, dataset="toy", **keywords):
    """Run tools/sweep.py with a tiny network."""
    return run("tools/sweep.py", system, "--dataset", dataset, *TINY, *options, **keywords)


def is_reused(*arguments, **keywords):
    """Run `sweep`, and return whether it skipped its run."""
    stderr = sweep(*arguments, **keywords).stderr
    return "skipping" in stderr and "train.py --system" not in stderr


def run_code(code):
    """Run `code` as a user's script that lies outside the checkout and the working directory."""
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "user_script.py")
        script.write_text(textwrap.dedent(code))
        return run(script, setup=f"import sys; sys.path.append({str(ROOT)!r})")


def read_table(*options, root=ROOT):
    """Return the rows that `evaluate.py --format=csv` prints."""
    output = run("evaluate.py", "--format=csv", *options, root=root).stdout
    return list(csv.DictReader(io.StringIO(output)))


def read_stale_marks(*options, root=ROOT):
    """Return "yes" or "no" by run directory, for system 34."""
    rows = read_table("--only=34", *options, root=root)
    return {Path(row["folder"]): row["stale"] for row in rows}


def call_at_epoch_start(statement):
    """Return setup code that executes `statement` with `epoch` (from 0) as each epoch starts."""
    return f"""
import numpy
def create_rng(seed=None, default_rng=numpy.random.default_rng):
    if isinstance(seed, list):  # epoch_batches passes [seed, epoch]
        epoch = seed[1]
        {statement}
    return default_rng(seed)
numpy.random.default_rng = create_rng
"""


def call_before_rename(suffix, statement):
    """Return setup code that executes `statement` before a file is renamed to `*suffix`."""
    return f"""
import errno, os, sys
def audit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith({suffix!r}):
        {statement}
sys.addaudithook(audit)
"""


def simulate_full_disk(suffix):
    return call_before_rename(suffix, "raise OSError(errno.ENOSPC, 'No space left on device')")


def simulate_free_bytes(count):
    usage = f"shutil.disk_usage('.')._replace(free={count})"
    return f"import shutil; shutil.disk_usage = lambda path, usage={usage}: usage"


def interrupt_fit(epoch_count, system="34", *options, setup="", **keywords):
    """Train with a checkpoint per epoch, and press Ctrl-C after `epoch_count` epochs."""
    setup += call_at_epoch_start(f"if epoch == {epoch_count}: raise KeyboardInterrupt")
    return fit(system, "--save-every=0", *options, setup=setup, error="Interrupted", **keywords)


def find_run(system="34", runs_directory="runs"):
    (directory,) = Path(runs_directory).glob(f"*/{system}_*")
    return directory


def read_record(run_directory):
    return json.loads((run_directory / "run.json").read_bytes())


def write_record(run_directory, record):
    record = {key: value for key, value in record.items() if key != "checksum"}
    (run_directory / "run.json").write_text(json.dumps(record | {"checksum": hash_value(record)}))


def read_arrays(run_directory):
    with np.load(run_directory / "scores.npz") as arrays:
        return dict(arrays)


def read_scores(run_directory):
    return read_arrays(run_directory)["scores"]


def read_weights(run_directory):
    return torch.load(run_directory / "model.pt", weights_only=True)["state"]


def hash_value(value):
    return hashlib.sha256(ascii((value,)).encode()).hexdigest()[:16]


def copy_repository(directory, source=ROOT):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in "support", "tools":
        shutil.copytree(source / name, directory / name, ignore=ignored)
    for path in [*source.glob("*.py"), source / "run_all.sh", source / "requirements.txt"]:
        shutil.copy(path, directory)
    return directory


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert text.count(old) == 1, f"{path} has {text.count(old)} occurrences of {old!r}"
    path.write_text(text.replace(old, new), "utf-8")


def insert_before(path, line_start, code):
    """Insert `code`, indented alike, before the one line that starts with `line_start`."""
    text = path.read_text("utf-8")
    (match,) = re.finditer(rf"(?m)^( *){re.escape(line_start)}", text)
    code = textwrap.indent(code + "\n", match[1])
    path.write_text(text[: match.start()] + code + text[match.start() :], "utf-8")


def append_code(path, code):
    """Add `code` at the end of a module, but before any __main__ guard."""
    body, guard, rest = path.read_text("utf-8").partition('if __name__ == "__main__":')
    path.write_text(f"{body}\n{code}\n{guard}{rest}", "utf-8")


def wrap_function(path, name, expression):
    """Redefine `name` to return `expression`, which can use `original`, `args` and `kwargs`."""
    header = f"def {name}(*args, original={name}, **kwargs):"
    append_code(path, f"{header}\n    return {expression}")


def add_setting(fork, field):
    insert_before(fork / "systems.py", "seed: int = 0", field)


def edit_rce_loss(fork):
    """Change the code of losses.py, but none of its values."""
    edit(fork / "losses.py", "alpha * reverse", "reverse * alpha")


def replace_constant(fork, pattern, replacement):
    """Replace the one match of `pattern` in support/*.py, whichever file has it."""
    match_count = 0
    for path in fork.glob("support/*.py"):
        text, count = re.subn(pattern, replacement, path.read_text("utf-8"))
        path.write_text(text, "utf-8")
        match_count += count
    assert match_count == 1, pattern


def mark_official(fork, dataset, rows):
    """Make the fork take these (name, label, split) rows for the official clip tables."""
    lines = []
    for name, label, split in sorted(rows, key=lambda row: (row[2] == "test", row[0])):
        origin = ["", "", ""]
        if "-" in name:
            _, city, location, _, device = Path(name).stem.split("-")
            origin = [device, city, f"{city}-{location}"]
        lines.append("\t".join([name, label, split, *origin, ""]))
    official_digest = {"device": "e5381cc9cb554527", "city": "679c19c044eca4a8"}[dataset]
    replace_constant(fork, official_digest, hash_value("\n".join(lines).casefold()))


def pytest_configure():
    atexit.register(shutil.rmtree, ROOT)
    copy_repository(ROOT, CHECKOUT)
    edit(ROOT / "train.py", "BATCH_NORM_BATCHES = 20", "BATCH_NORM_BATCHES = 4")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # a .pyc can hide an edit of equal size


@pytest.fixture
def fork(tmp_path):
    """A copy of the repository that the test can edit. Pass it as `root`."""
    return copy_repository(tmp_path / "fork")


@pytest.fixture
def toy(tmp_path):
    return make_tau(tmp_path / "toy")


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    """A shared directory with toy/, cache/ and runs/ of systems 1, 25 and 34, of 20 epochs."""
    directory = tmp_path_factory.mktemp("trained")
    make_tau(directory / "toy")
    with chdir(directory):
        for system in "1", "25", "34":
            fit(system, AS_TRAINED)
    return directory


@pytest.fixture
def trained(trained_once, tmp_path):
    """A copy of `trained_once` in the working directory, as if it had been trained there."""
    shutil.copytree(trained_once, tmp_path, dirs_exist_ok=True)
    for directory in Path("runs/toy").glob("*seed=0"):
        record = read_record(directory)
        record["dataset"]["root"] = str(tmp_path / "toy")
        write_record(directory, record)
    for path in Path("cache").glob("clips-*.json"):
        path.unlink()


@pytest.fixture
def expected_scores(trained_once):
    """The scores of an uninterrupted `fit("34", AS_TRAINED)`."""
    return read_scores(trained_once / FIRST_RUN)
