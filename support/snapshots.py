"""Which project files a process has used, and whether they have changed since.

A snapshot maps a file's path, relative to ROOT, to its text if it is a Python file and to its
checksum otherwise.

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
from itertools import pairwise, product
from os.path import realpath
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from support.utils import hash_file, write_atomically

type Snapshot = dict[str, str]

ROOT = Path(__file__).resolve().parents[1]
METHOD_FILES = ["systems.py", "features.py", "data.py", "models.py", "losses.py", "train.py"]
# These do not decide what the network sees or learns. They are copied, so that a run's source/
# works, but never compared.
UNCOMPARED_FILES = """
    evaluate.py tools/sweep.py tools/submit.py support/archives.csv support/published.csv
    support/__init__.py support/cache.py support/checkpoints.py support/cli.py
    support/clip_tables.py support/download.py support/extraction.py support/model_files.py
    support/published.py support/records.py support/results.py support/runs.py
    support/snapshots.py support/tables.py support/utils.py
""".split()
LIBRARY_PATTERN = re.compile(r"site-packages|dist-packages|\.egg-info")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
MAX_COPY_BYTES = 10**6  # a larger data file is recorded by its checksum alone
MISSING = "! missing or unreadable"  # neither valid Python nor a checksum
OUTPUT = "! rewritten"  # in recorded_files: this process has written the file since reading it
CHOICE_TABLES = ("FEATURES", "AUXILIARY")
# A condition is evaluated only if it consists of these nodes, which cannot call anything.
CONDITION_NODES: tuple = (ast.Name, ast.Attribute, ast.Constant, ast.Tuple, ast.List, ast.Load)
CONDITION_NODES += (ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop)

recorded_files: Snapshot = {}  # the project files that this process has read, as it read them
recorder = SimpleNamespace(ignore_depth=0, training_start_time=math.inf)


@cache  # an audit hook cannot be removed, so it is added once
def start_recording() -> None:
    """Record the modules loaded so far, and from now on each project file that is read."""
    for module in list(sys.modules.values()):
        if file := getattr(module, "__dict__", {}).get("__file__"):
            record_file(file)
    sys.addaudithook(handle_audit_event)


@cache
def is_package_directory(directory: Path) -> bool:
    """Return whether pip has installed packages into `directory`, as with --target."""
    return directory not in (ROOT, Path.cwd()) and any(directory.glob("*.dist-info"))


def get_project_name(file: str) -> str:
    """Return the path of `file` relative to ROOT, or "" if it is not a project file."""
    if LIBRARY_PATTERN.search(file) or file.startswith(f"{STANDARD_LIBRARY}{os.sep}"):
        return ""
    typed_path = Path(os.path.abspath(file))
    real_path = typed_path.parent.resolve() / typed_path.name
    directories = [ROOT, Path.cwd(), *(Path(entry).resolve() for entry in sys.path)]
    excluded = [
        STANDARD_LIBRARY.resolve(),
        ROOT / "tests",
        *filter(is_package_directory, directories),
    ]
    for variable, value in os.environ.items():  # such as TRITON_CACHE_DIR
        if re.search("CACHE|HF_HOME", variable) and not Path.cwd().is_relative_to(realpath(value)):
            excluded.append(Path(realpath(value)))
    if any(map(real_path.is_relative_to, excluded)):
        return ""
    # Below a symlinked directory, only the typed path is inside the project.
    for path, directory in product([real_path, typed_path], directories):
        if directory.name and path.is_relative_to(directory):
            if not any(part.startswith(".") for part in path.relative_to(directory).parts):
                is_same_drive = path.drive == ROOT.drive
                return Path(os.path.relpath(path, ROOT) if is_same_drive else path).as_posix()
    return ""


def is_compared(name: str) -> bool:
    """Return whether the file counts as code. Format 4 also stored others, such as dot files."""
    return name not in UNCOMPARED_FILES and not os.path.basename(name).startswith(".")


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
    """Record a project file when it is imported or read, and mark it when it is then written."""
    if event not in ("open", "os.rename") or isinstance(arguments[0], int):
        return
    with suppress(OSError, ValueError):
        file = os.fsdecode(arguments[0] if event == "open" else arguments[1])
        if event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if not file.endswith(".py") and get_project_name(file) in recorded_files:
                recorded_files[get_project_name(file)] = OUTPUT
        elif file.endswith(".pyc"):  # every import tries this file first
            record_file(source_from_cache(file))
        elif not recorder.ignore_depth:
            is_output = recorder.training_start_time < os.path.getmtime(file) < time.time() + 1
            # A traceback reopens a module, whose imported text must stay recorded.
            is_imported = file.endswith(".py") and get_project_name(file) in recorded_files
            if not (is_output or is_imported):
                record_file(file)


def record_file(file: str) -> None:
    name = get_project_name(file)
    if name and is_compared(name) and os.path.isfile(file):
        recorded_files[name] = read_entry(name)


def add_recorded_files(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with the files that this process has read, less those that it rewrote."""
    entries = sorted((snapshot | recorded_files).items())
    return {name: value for name, value in entries if value != OUTPUT}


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
    """Return "train.py" only for `python train.py` and `python -m train`, and otherwise the name
    of the user's script, or "notebook". %run and runpy replace __main__, but not orig_argv."""
    program = ""  # the interpreter's first argument that is neither an option nor its value
    for previous, argument in pairwise(sys.orig_argv):
        if not argument.startswith("-") and previous not in ("-W", "-X"):
            program = argument
            break
    main_file = getattr(sys.modules["__main__"], "__file__", None) or ""
    if Path(main_file).resolve() == ROOT / "train.py" and Path(program).stem == "train":
        return "train.py"
    files = [file for file in (program, main_file) if file.endswith(".py") and os.path.isfile(file)]
    names = [name for name in map(get_project_name, files) if name not in ("", "train.py")]
    return names[0] if names else "notebook"


def import_method_files() -> None:
    """Resolve train.py's lazy imports, so that later edits do not reach this process."""
    for module_name in "models", "losses":
        importlib.import_module(module_name)


def take_snapshot(earlier_snapshots: Iterable[Snapshot] = ()) -> Snapshot:
    """Return the method files, support/, the recorded files, and the current version of each
    file in `earlier_snapshots`."""
    support_files = [f"support/{path.name}" for path in ROOT.glob("support/*.py")]
    names = filter(is_compared, set(METHOD_FILES).union(support_files, *earlier_snapshots))
    return add_recorded_files({name: read_entry(name) for name in names if (ROOT / name).exists()})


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
    snapshot = texts | index.get("checksums", {})
    return {name: value for name, value in snapshot.items() if is_compared(name)}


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
        if name.endswith(".py") and not name.startswith("support/"):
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
        if prune_new_names(statement, existing_names, used_names) is None:
            current.body.remove(statement)
    return ast.compare(stored, current)


def get_bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def prune_new_names(
    statement: ast.stmt, existing_names: set[str], used_names: set[str]
) -> ast.stmt | None:
    """Return `statement` without its new imports and table entries, or None if all of it is new."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            new_names = used_names - existing_names  # an unused import is there for a side effect
            aliases[:] = [alias for alias in aliases if get_bound_name(alias) not in new_names]
            return statement if aliases else None
        case ast.Assign([ast.Subscript(ast.Name(name), ast.Constant(key))]):
            return None if name in CHOICE_TABLES and key not in existing_names else statement
        case ast.AnnAssign(ast.Name(name), value=ast.Dict(keys, values)) if name in CHOICE_TABLES:
            for index, key_node in reversed(list(enumerate(keys))):
                if isinstance(key_node, ast.Constant) and key_node.value not in existing_names:
                    del keys[index], values[index]
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return statement if name in existing_names else None
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return statement if name in existing_names else None
    return statement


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
