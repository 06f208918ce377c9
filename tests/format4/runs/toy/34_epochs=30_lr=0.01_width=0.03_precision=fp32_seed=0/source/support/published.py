"""The display names of systems, and the accuracies that Wu and Lee published under those names."""

import csv
from collections.abc import Collection
from functools import cache
from pathlib import Path

from support.records import Record, serialise_settings
from systems import SYSTEMS, Settings

ACCURACY_TABLE = Path(__file__).with_name("published.csv")  # Tables II, III and the report's 2
DISPLAY_NAMES = {
    "logmel": "Baseline",
    "lsmn": "LSMN",
    "sdbd": "SDBD",
    "hpss": "HPSS",
    "scalogram": "Scalogram",
    "scalogram_diff": "Scalogram [-1 0 1]",
    "scalogram_sdbd": "Scalogram 3-way SDBD",
    "rce": "RCE",
}
PAPER_SETTINGS = {"batch_size": 100, "epochs": 40, "lr": 1e-4, "width": 1.0, "weight_decay": 1e-4}
PAPER_SETTINGS |= {"time_pool": False, "cosine": False}
REPORT_SETTINGS = PAPER_SETTINGS | {"weight_decay": 1.5e-3}


@cache
def get_accuracies(name: str, dataset_name: str) -> dict[str, float]:
    """Return the published accuracy in percent by subset, or {} if there is none."""
    for row in csv.DictReader(ACCURACY_TABLE.read_text().splitlines()):
        if (row.pop("name"), row.pop("dataset")) == (name, dataset_name):
            return {subset: float(value) for subset, value in row.items()}
    return {}


def describe_settings(settings: Record, omitted: Collection[str] = ()) -> str:
    """Return a name built from all settings, so that an edited row cannot match a published one."""
    remaining = dict(settings)
    feature, size = remaining.pop("feature"), remaining.pop("size")
    aux_loss, alpha = remaining.pop("aux_loss"), remaining.pop("alpha")
    parts = [DISPLAY_NAMES.get(feature, feature) + (f" {size}" if size else "")]
    if remaining.pop("dlds"):
        parts.append("DLDS")
    if remaining.pop("mask_long"):
        parts.append("bin mask")
    if aux_loss != "none":
        parts.append(f"RFL ({DISPLAY_NAMES.get(aux_loss, aux_loss)}, alpha {alpha:g})")
    if remaining.pop("mixstyle"):
        parts.append("Freq-MixStyle")
    defaults = serialise_settings(Settings())
    defaults |= REPORT_SETTINGS if feature.startswith("scalogram") else PAPER_SETTINGS
    for name, value in remaining.items():
        if name != "seed" and name not in omitted and (name, value) not in defaults.items():
            parts.append(name if value is True else f"{name}={value}")
    return " + ".join(parts)


def describe_system(system: str) -> str:
    return describe_settings(serialise_settings(SYSTEMS[system]))
