"""Which project files a process has used, and whether they have changed since.

Importing this module starts the recording. A snapshot maps a file's path, relative to ROOT, to its
text if it is a Python file and to its checksum otherwise.

Any change to existing code counts. Comments, rows of SYSTEMS, new definitions, new entries of
CHOICE_TABLES and branches that a run's settings do not take are no change.
"""

import ast
import importlib
import json
import math
import os
import re
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import decode_source, source_from_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from support.utils import hash_file, write_atomically

type Snapshot = dict[str, str]

ROOT = Path(__file__).resolve().parents[1]
METHOD_FILES = ["systems.py", "features.py", "data.py", "models.py", "losses.py", "train.py"]
# These cannot affect training. They are copied, so that a run's source/ works, but never compared.
UNCOMPARED_FILES = ["evaluate.py", "tools/sweep.py", "tools/submit.py"]
UNCOMPARED_FILES += ["support/results.py", "support/tables.py", "support/published.py"]
UNCOMPARED_FILES += ["support/archives.csv", "support/published.csv"]
LIBRARY_PATTERN = re.compile(r"site-packages|dist-packages|\.egg-info")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
MAX_COPY_BYTES = 10**6  # a larger data file is recorded by its checksum alone
MISSING = "! missing or unreadable"  # neither valid Python nor a checksum
CHOICE_TABLES = ("FEATURES", "AUXILIARY")
# A condition is evaluated only if it consists of these nodes, which cannot call anything.
CONDITION_NODES: tuple = (ast.Name, ast.Attribute, ast.Constant, ast.Tuple, ast.List, ast.Load)
CONDITION_NODES += (ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop)

recorded_files: Snapshot = {}  # the project files that this process has read, as it read them
recorder = SimpleNamespace(ignore_depth=0, training_start_time=math.inf)


def get_project_name(file: str) -> str:
    """Return the path of `file` relative to ROOT, or "" if it is not a project file."""
    compiler_cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # torch sets it, if the user has not
    if LIBRARY_PATTERN.search(file) or (compiler_cache and file.startswith(compiler_cache)):
        return ""
    path = Path(os.path.abspath(file))
    path = path.parent.resolve() / path.name
    if path.is_relative_to(STANDARD_LIBRARY) or path.is_relative_to(ROOT / "tests"):
        return ""
    for directory in ROOT, Path.cwd(), *(Path(entry).resolve() for entry in sys.path):
        if directory.name and path.is_relative_to(directory):
            if not any(part.startswith(".") for part in path.relative_to(directory).parent.parts):
                is_same_drive = path.drive == ROOT.drive
                return Path(os.path.relpath(path, ROOT) if is_same_drive else path).as_posix()
    return ""


@contextmanager
def ignore_reads() -> Iterator[None]:
    """Record only imports in this block. It wraps reads of datasets, the cache and other runs."""
    recorder.ignore_depth += 1
    try:
        yield
    finally:
        recorder.ignore_depth -= 1


@contextmanager
def ignore_new_files() -> Iterator[None]:
    """Do not record a file that is written during this block: it is an output, not an input."""
    recorder.training_start_time = time.time()
    try:
        yield
    finally:
        recorder.training_start_time = math.inf


def handle_audit_event(event: str, arguments: tuple) -> None:
    """Record a project file when it is imported or opened for reading."""
    if event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    with suppress(OSError, ValueError):
        file = os.fsdecode(arguments[0])
        if file.endswith(".pyc"):  # every import tries this file first
            record_file(source_from_cache(file))
        elif not recorder.ignore_depth:
            is_output = recorder.training_start_time < os.path.getmtime(file) < time.time() + 1
            # A traceback reopens a module, whose imported text must stay recorded.
            is_imported = file.endswith(".py") and get_project_name(file) in recorded_files
            if not (is_output or is_imported):
                record_file(file)


def record_file(file: str) -> None:
    name = get_project_name(file)
    if name and name not in UNCOMPARED_FILES and os.path.isfile(file):
        recorded_files[name] = read_entry(name)


def read_entry(name: str) -> str:
    """Return a snapshot's value for the file as it is on disk now."""
    try:
        status = (ROOT / name).stat()
        return read_entry_version(name, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError, SyntaxError, UnicodeDecodeError:
        return MISSING


@cache
def read_entry_version(name: str, version: tuple[int, ...]) -> str:
    """`version` is only a part of the cache key, so that a modified file is read again."""
    path = ROOT / name
    with ignore_reads():
        return decode_source(path.read_bytes()) if name.endswith(".py") else hash_file(path)


def get_script_name() -> str:
    """Return the name of the running script. A sweep or a notebook counts as train.py."""
    file = getattr(sys.modules["__main__"], "__file__", None) or ""
    name = get_project_name(file) if file.endswith(".py") else ""
    return name if name and name not in UNCOMPARED_FILES else "train.py"


def import_method_files() -> None:
    """Resolve train.py's lazy imports, so that later edits do not reach this process."""
    for module_name in "models", "losses":
        importlib.import_module(module_name)


def take_snapshot(earlier_snapshots: Iterable[Snapshot] = ()) -> Snapshot:
    """Return the method files, support/, the recorded files, and the current version of each
    file in `earlier_snapshots`."""
    support_files = [f"support/{path.name}" for path in ROOT.glob("support/*.py")]
    names = set(METHOD_FILES).union(support_files, *earlier_snapshots) - set(UNCOMPARED_FILES)
    snapshot = {name: read_entry(name) for name in names if (ROOT / name).exists()}
    return dict(sorted((snapshot | recorded_files).items()))


def get_copy_path(directory: Path, name: str) -> Path:
    return directory / name.replace("../", "outside/").replace(":", "")


@ignore_reads()
def save_snapshot(snapshot: Snapshot, directory: Path, **metadata: Any) -> None:
    """Copy the files into `directory`. files.json is written last, and marks the copy complete."""
    if snapshot == load_snapshot(directory):
        return
    python_files = [name for name in snapshot if name.endswith(".py")]
    checksums = {name: value for name, value in snapshot.items() if name not in python_files}
    for name in python_files:
        write_atomically(get_copy_path(directory, name), snapshot[name].encode())
    # predict.py is in the snapshot only if training imported it, but every copy needs it.
    for name in [*checksums, *UNCOMPARED_FILES, *({"predict.py"} - snapshot.keys())]:
        path = ROOT / name
        is_unchanged = name not in checksums or checksums[name] == read_entry(name)
        if is_unchanged and path.exists() and path.stat().st_size < MAX_COPY_BYTES:
            write_atomically(get_copy_path(directory, name), path.read_bytes())
    index = metadata | {"files": python_files, "checksums": checksums}
    write_atomically(directory / "files.json", json.dumps(index, indent=1).encode())


@ignore_reads()
def load_snapshot(directory: Path) -> Snapshot | None:
    """Return the snapshot that save_snapshot wrote, or None if it is incomplete."""
    try:
        index = json.loads((directory / "files.json").read_bytes())
        texts = {name: get_copy_path(directory, name).read_text() for name in index["files"]}
    except OSError, ValueError:
        return None
    return texts | index.get("checksums", {})


def list_changed_files(
    stored: Snapshot, settings: dict[str, Any], current: Snapshot | None = None
) -> list[str]:
    """Return the files of both snapshots that differ for a run with these `settings`. By default,
    `current` has the modules as this process imported them, and other files as they are on disk."""
    if current is None:
        modules = {name: text for name, text in recorded_files.items() if name.endswith(".py")}
        current = {name: modules.get(name) or read_entry(name) for name in stored}
    names = [name for name in stored if name in current and stored[name] != current[name]]
    if not names:
        return []
    replaced_names: set[str] = set()
    for name, text in [*stored.items(), *current.items()]:
        if not name.startswith("support/"):
            replaced_names |= list_replaced_settings(text)
    constant_settings = {k: v for k, v in settings.items() if k not in replaced_names}
    changed_names = []
    for name in names:
        texts = stored[name], current[name]
        if not name.endswith(".py") or not is_equivalent(*texts, json.dumps(constant_settings)):
            changed_names.append(name)
    return changed_names


@cache
def list_replaced_settings(text: str) -> set[str]:
    """Return the settings that the code itself changes, as in replace(settings, mixstyle=True)."""
    names: set[str] = set()
    if "replace(" in text:
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("replace"):
                    names.update(keyword.arg or "" for keyword in node.keywords)
    return names


@cache
def is_equivalent(stored_text: str, current_text: str, settings_json: str) -> bool:
    """Return whether two versions of a Python file do the same for a run with these settings."""
    settings = json.loads(settings_json)
    try:
        stored, current = ast.parse(stored_text), ast.parse(current_text)
    except SyntaxError:
        return False
    used_names = {node.id for node in ast.walk(current) if isinstance(node, ast.Name)}
    for tree in stored, current:
        Pruner(settings).visit(tree)
    existing_names = set(map(str, settings.values()))  # such as "sdbd", a key of FEATURES
    for node in ast.walk(stored):
        match node:
            case ast.alias():
                existing_names.add(get_bound_name(node))
            case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                existing_names.add(name)
            case ast.Constant(str(text)):
                existing_names.add(text)
    for statement in list(current.body):
        if not remove_additions(statement, existing_names, used_names):
            current.body.remove(statement)
    return ast.compare(stored, current)


def get_bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def remove_additions(statement: ast.stmt, existing_names: set[str], used_names: set[str]) -> bool:
    """Remove new imports and table entries from `statement`. Return whether any of it is left."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            new_names = used_names - existing_names  # an unused import is there for a side effect
            aliases[:] = [alias for alias in aliases if get_bound_name(alias) not in new_names]
            return bool(aliases)
        case ast.Assign([ast.Subscript(ast.Name(name), ast.Constant(key))]) if (
            name in CHOICE_TABLES
        ):
            return key in existing_names
        case ast.AnnAssign(ast.Name(name), value=ast.Dict(keys, values)) if name in CHOICE_TABLES:
            for index, key_node in reversed(list(enumerate(keys))):
                if isinstance(key_node, ast.Constant) and key_node.value not in existing_names:
                    del keys[index], values[index]
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name in existing_names
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name in existing_names
    return True


class Pruner(ast.NodeTransformer):
    """Remove docstrings, the branches that `settings` does not take, and the fields of Settings
    and rows of SYSTEMS, whose values a run records itself."""

    def __init__(self, settings: dict[str, Any]):
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}
        self.namespace = {"__builtins__": {}, "settings": SimpleNamespace(**values)}

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        match node.targets:
            case [ast.Name("SYSTEMS") | ast.Subscript(ast.Name("SYSTEMS"))]:
                return None
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST | None:
        self.generic_visit(node)
        return node if node.body or node.orelse else None  # such as a loop that only adds rows

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.name == "Settings":
            node.body = [child for child in node.body if not isinstance(child, ast.AnnAssign)]
        return self.generic_visit(node)

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        is_taken = self.evaluate_condition(node.test)
        if is_taken is None:
            return node
        return node.body if is_taken else node.orelse

    visit_IfExp = visit_If

    def evaluate_condition(self, condition: ast.expr) -> bool | None:
        """Return the value of `condition`, or None if the settings do not determine it."""
        if isinstance(condition, ast.BoolOp) and isinstance(condition.op, ast.And):
            if False in map(self.evaluate_condition, condition.values):
                return False
        if all(isinstance(node, CONDITION_NODES) for node in ast.walk(condition)):
            with suppress(NameError, AttributeError, TypeError):
                return bool(eval(ast.unparse(condition), self.namespace))
        return None


for loaded_module in list(sys.modules.values()):
    if module_file := getattr(loaded_module, "__dict__", {}).get("__file__"):
        record_file(module_file)
sys.addaudithook(handle_audit_event)
