"""Which edits to a Python file count as a change, and which files training records."""

import ast
import json
from pathlib import Path

import pytest
from conftest import find_run, fit, insert_before, posix, read_table, run_code

from support.snapshots import list_changed_files

STORED = '''
import math
FEATURES: dict = {"sdbd": 1, "hpss": 2}
SYSTEMS = {"1": 1}
class Settings:
    size: int = 0
def step(x, settings):
    """A docstring."""
    if settings.size > 0:
        x = math.exp(x)
    if settings.shape == (1, 2):
        x = -x
    return x
'''
SETTINGS = {"feature": "sdbd", "size": 3, "shape": [1, 2], "k": 0, "arch": "cnn"}
RETURN = "    return x"
EQUIVALENT_EDITS = {
    "docstring": ("A docstring.", "Another."),
    "row": ('{"1": 1}', '{"1": 2}\nfor i in range(3):\n    SYSTEMS[f"M{i}"] = i'),
    "field": ("size: int = 0", "size: int = 5\n    k: int = 0"),
    "entry": ('"hpss": 2}', '"hpss": 2, "mfcc": 3}\nFEATURES["cqt"] = 4'),
    "used import": ("import math", "import math, random\ndef draw(): return random.random()"),
    "branch": (RETURN, f"    if settings.k > 0:\n        return 0\n{RETURN}"),
    "conjunction": (RETURN, f"    if x.any() and settings.k:\n        return 0\n{RETURN}"),
    "expression": (RETURN, "    return 0 if settings.arch in ('rnn', 'transformer') else x"),
}
CHANGING_EDITS = {
    "taken branch": ("math.exp", "math.log"),
    "branch on a tuple": ("-x", "+x"),
    "new taken branch": (RETURN, f"    if not settings.k:\n        return 0\n{RETURN}"),
    "branch on a variable": (RETURN, f"    if settings.k or x:\n        return 0\n{RETURN}"),
    "unused entry": ('"hpss": 2', '"hpss": 3'),
    "replaced entry": ("SYSTEMS =", 'FEATURES["sdbd"] = 5\nSYSTEMS ='),
    "import for its side effect": ("import math", "import math\nimport patches"),
    "other module": ("import math", "import cmath as math"),
    "top-level call": ("SYSTEMS =", "print()\nSYSTEMS ="),
    "redefinition": ("SYSTEMS =", "math = None\nSYSTEMS ="),
    "new method": ("size: int = 0", "size: int = 0\n    def __eq__(self, other): return True"),
    "replaced setting": (
        RETURN,
        f"    if settings.k:\n        return 0\n{RETURN}\nON = replace(Settings(), k=1)",
    ),
}


def is_changed(old, new):
    current = STORED.replace(old, new)
    assert current != STORED and ast.parse(current)
    return list_changed_files({"a.py": STORED}, SETTINGS, {"a.py": current}) == ["a.py"]


@pytest.mark.parametrize("name", EQUIVALENT_EDITS)
def test_addition_is_no_change(name):
    assert not is_changed(*EQUIVALENT_EDITS[name])


@pytest.mark.parametrize("name", CHANGING_EDITS)
def test_edit_is_a_change(name):
    assert is_changed(*CHANGING_EDITS[name])


def test_file_read_by_the_first_import_is_recorded(toy, fork):
    Path("config.txt").write_text("1")
    (fork / "augment.py").write_text("GAIN = open('config.txt').read()")
    insert_before(fork / "train.py", "import data", "import augment")
    fit("1", root=fork)
    Path("config.txt").write_text("2")
    assert "config.txt" in fit("1", root=fork).stderr


def test_file_that_training_writes_and_reads_back_is_not_recorded(toy, fork):
    code = "torch.save(model.state_dict(), 'best.pt')\ntorch.load('best.pt')"
    insert_before(fork / "train.py", "scaler.update()", code)
    for seed in 0, 1:
        fit("1", f"--seed={seed}", root=fork)
    assert [(row["seeds"], row["stale"]) for row in read_table(root=fork)] == [("2", "no")]


def test_dataset_cache_and_other_runs_are_not_recorded(trained):
    fit("34", "--runs=runs", "--tag=new")
    (directory,) = Path("runs/toy").glob("*tag=new*")
    assert {path.name for path in (directory / "source").iterdir() if path.is_dir()} == {
        "support",
        "tools",
    }
    assert '"checksums": {}' in (find_run("1") / "source/files.json").read_text()


def test_importing_predict_installs_no_audit_hook():
    run_code("""
        import sys
        hooks = []
        sys.addaudithook = hooks.append
        import evaluate, predict
        assert not hooks
        import train
        assert len(hooks) == 1
    """)


@posix
def test_only_the_inputs_of_training_are_recorded(toy, fork, monkeypatch, tmp_path_factory):
    Path("linked").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    Path("site/extra-1.0.dist-info").mkdir(parents=True)
    Path("kernels").mkdir()
    for name in ".env log.json table.csv kernels/a.json site/extra.py linked/teacher.pt".split():
        Path(name).write_text("0")
    monkeypatch.setenv("TRITON_CACHE_DIR", "kernels")
    code = """import os, extra
for name in ".env log.json table.csv kernels/a.json linked/teacher.pt".split():
    open(name).read()
open("log.json", "w").write(str(settings.seed + 1))
open("table.tmp", "w").write(str(settings.seed + 1))
os.replace("table.tmp", "table.csv")"""
    insert_before(fork / "train.py", "scaler.update()", code)
    fit("1", "--save-every=0", root=fork, setup="import sys; sys.path.append('site')")
    index = json.loads((find_run("1") / "source/files.json").read_text())
    outside = [name for name in [*index["files"], *index["checksums"]] if name.startswith("..")]
    assert outside == ["../linked/teacher.pt"]
    assert not list(find_run("1").rglob(".*"))
