"""Writing and reading model.pt and checkpoint.pt, and checking a saved model against the code."""

import io
import shlex
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import features
import models
from support import extraction, records
from support.records import Record
from support.utils import UserError, log, write_atomically
from systems import Settings

LOGIT_TOLERANCE = 0.005  # relative to the largest logit; covers another host's rounding


def save_file(path: Path, contents: Record) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError
    torch.save(contents, buffer)
    write_atomically(path, buffer.getbuffer())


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


def parse_settings(record: Record) -> Settings:
    """Return the record's settings. A field that is newer than the record has its default."""
    values: dict[str, Any] = {}
    for name, default in asdict(Settings()).items():
        value = record["settings"].get(name, default)
        values[name] = tuple(value) if isinstance(default, tuple) else value
    return Settings(**values)


def extract_test_segments(settings: Settings, sample_rate: int) -> np.ndarray:
    """This skips features.load_audio, as prediction does, and so detects an edit to it."""
    wave = features.convert_to_mono(extraction.create_test_signal(sample_rate))
    return features.prepare_clip(wave, sample_rate, settings.feature, settings.size)[0]


def compute_logits(network: models.Network, contents: Record) -> np.ndarray:
    """Return a CPU network's logits for the test signal. `contents` has the network's record."""
    settings = parse_settings(contents)
    segments = extract_test_segments(settings, contents["dataset"]["rate"])
    x = torch.from_numpy(segments[:, data.select_components(segments.shape[1], settings)])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return network.logits(x).numpy()


def build_network(contents: Record, path: Path) -> models.Network:
    """Return the network of a loaded model or checkpoint, on the CPU. Raise UserError unless the
    current code reproduces the stored fingerprint and logits of the test signal."""
    settings = parse_settings(contents)
    dataset = contents["dataset"]
    state = contents["state"]
    if "finished" not in contents:  # of a checkpoint's state_dicts, the network's has "mean"
        state = next(part for part in state.values() if isinstance(part, dict) and "mean" in part)
    hint = "use the code that trained it"
    script = path.parent / "source" / "predict.py"
    if script.exists():
        hint += f": {shlex.join(['python', str(script), '--model', str(path), 'AUDIO'])}"
    if settings.feature not in features.FEATURES:
        raise UserError(f"{path}: FEATURES has no key '{settings.feature}'; {hint}")
    fingerprint = extraction.compute_fingerprint(extract_test_segments(settings, dataset["rate"]))
    if not extraction.is_same_fingerprint(contents["probe"], fingerprint):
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
        logits = compute_logits(network, contents)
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
