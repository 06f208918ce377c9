"""checkpoint.pt: the local variables of train.fit between epochs.

Each object that the variables reach at the loop's header has a path, such as "optimizers[0]", and
is restored in place, so aliases survive. A value that is created later must be plain data.
"""

import io
import math
import sys
import time
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from support import model_files, snapshots
from support.compiler import CompiledStep
from support.records import Record, Run, convert_to_json
from support.segments import Segments
from support.utils import UserError, log
from systems import Settings

REFERENCE = "\0"  # followed by a path, it stands for that object
SCALARS = (bool, int, float, str, type(None))
CONSTANTS: tuple = (Settings, Segments, Run, CompiledStep, Path, torch.device, torch.dtype, range)
CONSTANTS += (tuple, type, ModuleType, BuiltinFunctionType, np.generic)


def list_children(value: Any, path: str) -> list[tuple[str, Any]]:
    items: list[tuple[Any, Any]] = []
    if isinstance(value, nn.Module):
        items = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        items += value.named_children()
    elif isinstance(value, CompiledStep):
        items = [("function", value.function)]
    elif isinstance(value, dict) and all(type(key) in SCALARS for key in value):
        items = list(value.items())
    elif isinstance(value, dict | list | tuple | deque):
        items = list(enumerate(value.values() if isinstance(value, dict) else value))
    return [(f"{path}[{key!r}]", item) for key, item in items]


def get_state(value: Any) -> Any:
    """Return what set_state needs, or None for a constant. Raise TypeError for an unknown type."""
    if hasattr(type(value), "load_state_dict"):
        return value.state_dict()
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict | list | set | deque):
        return dict(value) if isinstance(value, dict) else list(value)
    if isinstance(value, FunctionType):  # a closure of fit's own has only fit's variables
        if not value.__closure__ or value.__qualname__.startswith("fit."):
            return None
    elif isinstance(value, CONSTANTS):
        return None
    raise TypeError


def set_state(value: Any, state: Any) -> None:
    if isinstance(value, torch.optim.Optimizer):  # it replaces its groups, which may have aliases
        groups = value.param_groups
        value.load_state_dict(state)
        for group, loaded_group in zip(groups, value.param_groups, strict=True):
            group.update(loaded_group)
        value.param_groups = groups
    elif hasattr(value, "load_state_dict"):
        if state:  # a GradScaler has no state outside fp16
            value.load_state_dict(state)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, Tensor):
        value.requires_grad_(state.requires_grad).data.copy_(state.detach())
    elif isinstance(value, np.ndarray):
        if not np.array_equal(value, state):  # a read-only array is always equal
            value[...] = state
    elif state is not None:
        value.clear()
        value.extend(state) if isinstance(value, list | deque) else value.update(state)


def restore_format_4_value(current: Any, saved: Any) -> Any:
    """Return a variable of formats 3 and 4, which stored values in place of references."""
    if isinstance(current, list) and isinstance(saved, list):
        saved[: len(current)] = map(restore_format_4_value, current, saved, strict=False)
    elif isinstance(current, dict) and isinstance(saved, dict):
        saved = {key: restore_format_4_value(current.get(key), item) for key, item in saved.items()}
    elif not (isinstance(current, np.random.Generator) or getattr(current, "requires_grad", False)):
        return np.array(saved) if isinstance(current, np.ndarray) else saved
    set_state(current, saved)
    return current


def map_container(function: Callable, value: Any) -> Any:
    """Apply `function` to a container's keys and items. Raise TypeError for any other type."""
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({function(key): function(item) for key, item in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(map(function, value))
    raise TypeError


class Checkpointer:
    def __init__(self, variables: MutableMapping[str, Any]):
        self.variables = variables
        self.names = list(variables)
        self.objects: dict[str, Any] = {}  # by path
        self.paths: dict[int, str] = {}  # by id()
        pending = list(variables.items())
        for path, value in pending:  # breadth first, so that a variable's path is its name
            if type(value) not in SCALARS and id(value) not in self.paths:
                self.objects[path] = value
                self.paths[id(value)] = path
                pending += list_children(value, path)

    def capture(self) -> Record:
        """Return the checkpoint's contents, or {} if a variable cannot be stored."""
        contents: Record = {"state": {}, "attributes": {}, "variables": {}}
        try:
            for path, value in self.objects.items():
                contents["state"][path] = self.encode(get_state(value))
                if isinstance(value, nn.Module):  # such as `training`, or an unregistered tensor
                    attributes = {k: v for k, v in vars(value).items() if not k.startswith("_")}
                    contents["attributes"][path] = self.encode_plain(attributes | value._buffers)
            for path in filter(self.variables.__contains__, self.names):
                contents["variables"][path] = self.encode(self.variables[path])
            loop_variables = {k: v for k, v in self.variables.items() if k not in self.names}
            contents["variables"] |= self.encode_plain(loop_variables)
            return contents
        except TypeError, ValueError:
            log(f"warning: no checkpoints are written, as `{path}` in fit cannot be restored")
            return {}

    def encode_plain(self, values: Record) -> Record:
        """Encode the values that can be stored, and leave out the others."""
        encoded = {}
        for name, value in values.items():
            with suppress(TypeError, ValueError):
                encoded[name] = self.encode(value)
        return encoded

    def encode(self, value: Any) -> Any:
        """Return `value` in types that weights_only=True loads. Bytes stand for a numpy value."""
        if id(value) in self.paths:
            return REFERENCE + self.paths[id(value)]
        if isinstance(value, np.generic | np.ndarray):
            buffer = io.BytesIO()
            np.save(buffer, value, allow_pickle=False)
            return buffer.getvalue()
        if type(value) in (*SCALARS, Tensor):
            return value
        return map_container(self.encode, value)

    def decode(self, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(REFERENCE):
            return self.objects[value.removeprefix(REFERENCE)]
        if isinstance(value, bytes):
            return np.load(io.BytesIO(value))[()]
        return value if isinstance(value, (*SCALARS, Tensor)) else map_container(self.decode, value)

    def restore(self, checkpoint: Record) -> None:
        state = checkpoint["state"]
        if checkpoint["format"] == 1:  # it lacks the scheduler's state, so replay its steps
            with warnings.catch_warnings(action="ignore"):
                for _ in range(len(checkpoint["history"]) * self.variables["steps"]):
                    self.variables["scheduler"].step()
            optimizer = self.variables["optimizer"].state_dict() | {"state": state.pop("adam")}
            state |= {"optimizer": optimizer, "scheduler": None}
        for name, saved in checkpoint["variables"].items():
            if checkpoint["format"] < 5:
                self.variables[name] = restore_format_4_value(self.variables.get(name), saved)
            else:
                self.variables[name] = self.decode(saved)
        for path, value in self.objects.items():
            if path in state or (path in self.names and hasattr(value, "load_state_dict")):
                set_state(value, self.decode(state[path]))
            for name, attribute in checkpoint.get("attributes", {}).get(path, {}).items():
                setattr(value, name, self.decode(attribute))


def resume_epochs(
    run: Run | None, epoch_count: int, interval_seconds: float, device: torch.device
) -> Iterable[int]:
    """Restore the caller's variables from the run's checkpoint, if any, and return the remaining
    epochs. After each, a checkpoint is written if `interval_seconds` have passed since the last."""
    if run and run.record["history"]:
        log("warning: no checkpoints are written, as this run calls fit more than once")
        run.weights_path.unlink(missing_ok=True)
        return range(epoch_count)
    checkpointer = Checkpointer(sys._getframe(1).f_locals)
    if not (run and checkpointer.capture()):
        return range(epoch_count)
    first_epoch = 0
    if run.weights_path.exists():
        with snapshots.ignore_reads():
            checkpoint = model_files.load_file(run.weights_path, device)
        try:
            checkpointer.restore(checkpoint)
        except (RuntimeError, ValueError, KeyError, AttributeError, TypeError) as error:
            raise UserError(f"{run.weights_path} does not match fit ({error}); delete it") from None
        run.record["history"][:] = checkpoint["history"]
        first_epoch = checkpoint.get("epoch_count", len(checkpoint["history"]))
        log(f"resuming after epoch {first_epoch}")

    def iterate_epochs() -> Iterator[int]:
        due_time = time.monotonic() + interval_seconds
        for epoch in range(first_epoch, epoch_count):
            yield epoch
            if time.monotonic() >= due_time:
                if contents := checkpointer.capture():
                    run.save_source()
                    contents |= convert_to_json(run.record) | {"epoch_count": epoch + 1}
                    model_files.save_file(run.weights_path, contents)
                due_time = time.monotonic() + interval_seconds if contents else math.inf

    return iterate_epochs()
