"""Run a script in a new process that has torch preloaded, which saves seconds per command.

This module must not import the project, or a fork's process would run the checkout's code.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from multiprocessing import forkserver
from pathlib import Path
from types import ModuleType

CHECKOUT = Path(__file__).resolve().parents[1]
HAS_FORKSERVER = os.name == "posix"
CONTEXT = multiprocessing.get_context("forkserver" if HAS_FORKSERVER else "spawn")
CONTEXT.set_forkserver_preload(["torch._dynamo", "scipy.signal", "soundfile", "tqdm", "launcher"])
START_LOCK = threading.Lock()
TIMEOUT_SECONDS = 600


def get_environment():
    """Return a child's environment. Results are equal to the bit only on one CPU thread."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    overrides = {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    return os.environ | overrides | {"PATH": path}


def launch(script, *arguments, setup=""):
    """Run `script` as __main__, after the Python statements `setup`. Return a CompletedProcess."""
    argv = [str(Path(script).absolute()), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        logs = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = start_process(argv, setup, logs)
        try:
            process.join(TIMEOUT_SECONDS)
        finally:
            process.kill()
        output = [log.read_text("utf-8", "replace") for log in logs]
    return subprocess.CompletedProcess(argv, process.exitcode, *output)


def start_process(argv, setup, logs):
    with START_LOCK:
        main_module, environment = sys.modules["__main__"], dict(os.environ)
        sys.modules["__main__"] = ModuleType("__main__")  # multiprocessing would import it again
        os.environ.update(get_environment())  # the fork server inherits it
        try:
            server = {}
            if HAS_FORKSERVER:
                forkserver._forkserver.ensure_running()
                for name in "_forkserver_address", "_forkserver_authkey":
                    server[name] = getattr(forkserver._forkserver, name)
            arguments = argv, setup, logs, dict(os.environ), server
            process = CONTEXT.Process(target=run_child, args=arguments)
            process.start()
        finally:
            sys.modules["__main__"] = main_module
            os.environ.clear()
            os.environ.update(environment)
    return process


def run_child(argv, setup, logs, environment, server):
    gc.freeze()  # a collection would copy all of torch's pages
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)
        for descriptor in (1, 2)
    )
    project_paths = {CHECKOUT, CHECKOUT / "tools", CHECKOUT / "tests"}
    library_paths = [path for path in sys.path if Path(path) not in project_paths]
    sys.path, sys.argv = [str(Path(argv[0]).parent), *library_paths], argv
    sys.orig_argv = [sys.executable, *argv]
    if server:
        # Workers and scripts that this process starts come from the same fork server. As with
        # "spawn", they import the project afresh.
        vars(forkserver._forkserver).update(server, ensure_running=lambda: None)
        multiprocessing.get_context = lambda method=None: CONTEXT
        subprocess.Popen = PreloadedPopen
    exec(setup, {})
    runpy.run_path(argv[0], run_name="__main__")


class PreloadedPopen(subprocess.Popen):
    """Run `python SCRIPT ...` with `launch`, then replay its output and exit status."""

    def __init__(self, args, *positional, **options):
        if args[0] == sys.executable and str(args[1]).endswith(".py"):
            result = launch(*args[1:])
            replay = 'printf %s "$1"; printf %s "$2" >&2; exit $3'
            output = result.stdout, result.stderr, str(result.returncode % 256)
            args = ["sh", "-c", replay, "sh", *output]
        super().__init__(args, *positional, **options)
