import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter

import pytest
from conftest import CHECKOUT
from launcher import get_environment

TOP_LEVEL = {"data", "evaluate", "features", "losses", "models", "predict", "systems", "train"}
SCRIPTS = {"train", "evaluate", "predict"}
TOOLS = {path.stem for path in CHECKOUT.glob("tools/*.py")}
SUPPORT = {f"support.{path.stem}" for path in CHECKOUT.glob("support/*.py")}


def list_imports(module):
    names = set()
    for node in ast.walk(ast.parse((CHECKOUT / f"{module.replace('.', '/')}.py").read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def test_imports_are_acyclic_and_never_reach_a_script():
    for module in SUPPORT | (TOP_LEVEL - SCRIPTS):
        assert not list_imports(module) & (SCRIPTS | TOOLS), module
    TopologicalSorter({module: list_imports(module) for module in TOP_LEVEL | SUPPORT}).prepare()


def test_wheel_lists_the_eight_modules():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))
    assert set(project["tool"]["setuptools"]["py-modules"]) == TOP_LEVEL


@pytest.mark.parametrize("command", ["evaluate.py", "train.py --list", "predict.py --help"])
def test_command_starts_without_torch(trained, command):
    script, *arguments = command.split()
    argv = [sys.executable, "-X", "importtime", CHECKOUT / script, *arguments]
    result = subprocess.run(argv, capture_output=True, text=True, env=get_environment())
    assert result.stdout and "numpy" in result.stderr and "torch" not in result.stderr
