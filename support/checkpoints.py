"""checkpoint.pt and model.pt: the state of train.fit between epochs, and a trained network."""

import io
import math
import pickle
import shlex
import sys
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import features
import models
from support import extraction, records, snapshots
from support.records import Record, Run
from support.utils import UserError, log, write_atomically
from systems import Settings

LOGIT_TOLERANCE = 0.005  # relative to the largest logit; covers another host's rounding
EPOCH_LINE = "epoch {epoch:3d}  lr {lr:.2e}  loss {loss:.4f}  aux {aux_loss:9.4f}  {seconds:6.1f} s"
EPOCH_FIELDS = {"epoch", "lr", "loss", "aux_loss", "seconds"}


def log_epoch(history: list[Record], model: models.Network, metrics: Record, hardware: str) -> None:
    """Append the epoch's metrics to `history` and print them. Stop if a value is not finite."""
    entry = {"epoch": len(history) + 1} | {name: float(value) for name, value in metrics.items()}
    sums = torch.stack([tensor.sum().float() for tensor in model.state_dict().values()])
    if not (sums.isfinite().all() and all(map(math.isfinite, entry.values()))):
        raise UserError(
            f"the loss is not finite in epoch {entry['epoch']}; lower --lr or use --precision fp32"
        )
    history.append(entry | {"hardware": hardware})
    line = EPOCH_LINE.format_map(dict.fromkeys(EPOCH_FIELDS, 0) | entry)
    log(line + "".join(f"  {k} {v:.4g}" for k, v in entry.items() if k not in EPOCH_FIELDS))


def save_file(run: Run, contents: Record) -> None:
    """Write the run's record and `contents` to its weights_path, after updating its source/."""
    run.save_source()
    buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError
    torch.save(run.record | contents, buffer)
    write_atomically(run.weights_path, buffer.getbuffer())


def load_file(path: Path, device: torch.device | str = "cpu") -> Record:
    """Load a model or a checkpoint. Tensors that were saved from a GPU go to `device`."""

    def map_storage(storage: Any, saved_device: str) -> Any:
        return storage if saved_device == "cpu" else storage.to(device=torch.device(device))

    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not verify the checksums
                raise ValueError("checksum mismatch")
            file.seek(0)
            return records.upgrade_record(torch.load(file, map_storage, weights_only=True), path)
        except UserError:
            raise
        except Exception:  # zipfile, pickle and torch each raise many types
            raise UserError(
                f"{path} is damaged or not from train.py; copy it again or delete it"
            ) from None


def is_plain(value: Any) -> bool:
    """Return whether `value` is a number, text, a tensor, a numpy value, or a container of them."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    numpy_types = np.generic | np.ndarray | np.random.Generator
    return isinstance(value, int | float | str | None | torch.Tensor | numpy_types)


def convert_to_builtin(value: Any) -> Any:
    """Replace the numpy values and defaultdicts in `value`, which weights_only=True refuses."""
    if type(value) in (dict, defaultdict):
        return dict(convert_to_builtin(list(value.items())))
    if type(value) in (list, tuple, set):
        return type(value)(map(convert_to_builtin, value))
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def restore_value(current: Any, saved: Any) -> Any:
    """Return `saved` in the type of `current`. Containers and trained tensors keep their identity,
    since an optimiser may refer to them."""
    if isinstance(current, torch.Tensor) and current.requires_grad:
        current.data.copy_(saved)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = saved
    elif isinstance(current, dict) and isinstance(saved, dict):
        items = {key: restore_value(current.get(key), item) for key, item in saved.items()}
        current.clear()
        current |= items
    elif isinstance(current, list) and isinstance(saved, list):
        current[:] = map(restore_value, chain(current, repeat(None)), saved, strict=False)
    else:
        return np.array(saved) if isinstance(current, np.ndarray) else saved
    return current


def select_stateful(variables: Mapping[str, Any]) -> Record:
    """Return the variables that have a state_dict(), except layers of another one."""
    stateful = {k: v for k, v in variables.items() if hasattr(type(v), "load_state_dict")}
    modules = [value for value in stateful.values() if isinstance(value, torch.nn.Module)]
    layers = [layer for module in modules for layer in list(module.modules())[1:]]
    return {k: v for k, v in stateful.items() if v not in layers or k == "model"}


def select_plain(variables: Mapping[str, Any]) -> Record:
    return {name: convert_to_builtin(value) for name, value in variables.items() if is_plain(value)}


class Checkpointer:
    """Saves and restores the local variables of the function that calls its methods: those with a
    state_dict(), and plain ones that exist at the call to `resume` and have changed since."""

    def __init__(self, run: Run | None, interval_seconds: float, device: torch.device):
        self.run = run
        self.interval_seconds = interval_seconds
        self.device = device
        self.initial_values: dict[str, bytes] = {}
        self.saved_epoch_count = 0

    def resume(self, steps_per_epoch: int) -> list[Record]:
        """Restore the caller's variables from the checkpoint, if any. Return the history."""
        if not self.run:
            return []
        path = self.run.weights_path
        variables = sys._getframe(1).f_locals
        self.initial_values = {k: pickle.dumps(v) for k, v in select_plain(variables).items()}
        if path.exists():
            with snapshots.ignore_reads():
                checkpoint = load_file(path, self.device)
            state = checkpoint["state"]
            history = checkpoint["history"]
            if checkpoint["format"] == 1:  # it lacks the scheduler's state, so replay its steps
                with warnings.catch_warnings(action="ignore"):
                    for _ in range(len(history) * steps_per_epoch):
                        variables["scheduler"].step()
                optimizer = variables["optimizer"].state_dict() | {"state": state.pop("adam")}
                state |= {"optimizer": optimizer, "scheduler": None}
            for name in checkpoint["variables"].keys() & self.initial_values.keys():
                variables[name] = restore_value(variables[name], checkpoint["variables"][name])
            for name in state | select_stateful(variables):
                try:
                    if state[name]:  # a GradScaler has no state outside fp16
                        variables[name].load_state_dict(state[name])
                except RuntimeError, ValueError, KeyError, AttributeError:
                    raise UserError(
                        f"{path} does not match the variable `{name}` of train.fit; create that"
                        " before the resume call and add --keep, or delete the file to restart"
                    ) from None
            self.run.record["history"] = history
            self.saved_epoch_count = len(history)
            log(f"resuming after epoch {len(history)}")
        return self.run.record["history"]

    def save_if_due(self) -> None:
        """Write a checkpoint if the unsaved epochs took at least `interval_seconds`."""
        unsaved = self.run.record["history"][self.saved_epoch_count :] if self.run else []
        if self.run and sum(entry["seconds"] for entry in unsaved) >= self.interval_seconds:
            variables = sys._getframe(1).f_locals
            state = {name: value.state_dict() for name, value in select_stateful(variables).items()}
            changed = {}
            for name, value in select_plain(variables).items():
                if name in self.initial_values and pickle.dumps(value) != self.initial_values[name]:
                    changed[name] = value
            save_file(self.run, {"state": convert_to_builtin(state), "variables": changed})
            self.saved_epoch_count += len(unsaved)


def parse_settings(record: Record) -> Settings:
    """Return the record's settings. A field that is newer than the record has its default."""
    values: dict[str, Any] = {}
    for name, default in asdict(Settings()).items():
        value = record["settings"].get(name, default)
        values[name] = tuple(value) if isinstance(default, tuple) else value
    return Settings(**values)


def compute_logits(network: models.Network, settings: Settings, segments: np.ndarray) -> np.ndarray:
    components = data.select_components(segments.shape[1], settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return network.logits(torch.from_numpy(segments[:, components])).numpy()


def build_network(contents: Record, path: Path) -> models.Network:
    """Return the network of a loaded model or checkpoint, on the CPU. Raise UserError unless the
    current code reproduces the stored fingerprint and logits of the test signal."""
    settings = parse_settings(contents)
    dataset = contents["dataset"]
    state = contents["state"]
    if "finished" not in contents:  # of a checkpoint's state_dicts, the network's has "mean"
        state = next(part for part in state.values() if part and "mean" in part)
    hint = "use the code that trained it"
    script = path.parent / "source" / "predict.py"
    if script.exists():
        hint += f": {shlex.join(['python', str(script), '--model', str(path), 'AUDIO'])}"
    if settings.feature not in features.FEATURES:
        raise UserError(f"{path}: FEATURES has no key '{settings.feature}'; {hint}")
    # This skips features.load_audio, as prediction does, and so detects an edit to it.
    wave = features.convert_to_mono(extraction.create_test_signal(dataset["rate"]))
    segments, _ = features.prepare_clip(wave, dataset["rate"], settings.feature, settings.size)
    if not extraction.is_same_fingerprint(
        contents["probe"], extraction.compute_fingerprint(segments)
    ):
        raise UserError(
            f"{path}: feature '{settings.feature}' no longer gives the values of training (edits to"
            f" the wave belong in prepare_clip, not load_audio); {hint}"
        )

    counts = len(state["mean"]), len(dataset["classes"]), len(dataset.get("domains", [""]))
    network = models.build(settings, *counts)
    # A weight may be missing from `state` only if the logits do not depend on it. NaN reveals that.
    missing = {k: v.clone() for k, v in network.state_dict().items() if k not in state}
    try:
        nan_weights = {name: tensor * torch.nan for name, tensor in missing.items()}
        network.load_state_dict(nan_weights | state, strict="logits" not in contents)
        logits = compute_logits(network, settings, segments)
        network.load_state_dict(missing, strict=False)
    except RuntimeError:
        logits = np.array(np.nan)
    if np.isnan(logits).any():
        raise UserError(f"{path}: its weights do not fit the network that models.py builds; {hint}")
    stored = np.array(contents.get("logits", logits))
    error = np.abs(stored - logits).max() if stored.shape == logits.shape else np.inf
    tolerance = LOGIT_TOLERANCE * (1 + np.abs(stored).max())
    if error > tolerance:
        raise UserError(
            f"{path}: test-signal logits differ from the stored ones by {error:.3g} (tolerance"
            f" {tolerance:.3g}); {hint}"
        )
    if contents["format"] == 1:
        log(f"warning: {path} is from release 1.0.0, so an edit to the code would go unnoticed")
    return network.eval()
