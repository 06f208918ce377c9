"""The names of systems, and what Wu and Lee published under those names."""

from collections.abc import Collection
from dataclasses import asdict

from support.runs import Record, as_saved, defaults
from systems import SYSTEMS

WORDS = {
    "logmel": "Baseline",
    "lsmn": "LSMN",
    "sdbd": "SDBD",
    "hpss": "HPSS",
    "scalogram": "Scalogram",
    "scalogram_diff": "Scalogram [-1 0 1]",
    "scalogram_sdbd": "Scalogram 3-way SDBD",
    "rce": "RCE",
}
PAPER_RECIPE = {"batch_size": 100, "epochs": 40, "lr": 1e-4, "width": 1.0, "weight_decay": 1e-4}
PAPER_RECIPE |= {"time_pool": False, "cosine": False}
REPORT_RECIPE = PAPER_RECIPE | {"weight_decay": 1.5e-3}

# Tables II and III and the report's Table 2, in percent: seen, unseen and overall on Multi-Device,
# then the same on Multi-City.
ACCURACY: dict[str, tuple[float, ...]] = {
    "Baseline": (63.2, 45.5, 57.3, 71.6, 55.3, 61.8),
    "SDBD 11": (62.1, 45.5, 56.6, 69.9, 56.2, 61.7),
    "SDBD 31": (65.8, 47.3, 59.7, 72.7, 57.1, 63.3),
    "SDBD 101": (64.6, 49.9, 59.7, 72.3, 56.9, 63.0),
    "SDBD 201": (65.6, 49.7, 60.3, 72.6, 56.5, 62.9),
    "HPSS 11": (62.1, 44.6, 56.3, 71.6, 56.2, 62.3),
    "HPSS 31": (62.6, 46.4, 57.2, 70.8, 55.9, 61.8),
    "HPSS 101": (63.0, 44.8, 56.9, 72.3, 55.2, 62.0),
    "HPSS 201": (62.0, 44.0, 56.0, 71.7, 55.0, 61.7),
    "LSMN": (65.0, 58.7, 62.9, 65.3, 56.7, 60.1),
    "HPSS 31 + DLDS": (59.8, 39.0, 52.9, 70.6, 57.1, 62.4),
    "HPSS 101 + DLDS": (63.0, 42.7, 56.3, 71.2, 58.3, 63.4),
    "HPSS 201 + DLDS": (62.4, 46.5, 57.1, 71.3, 57.8, 63.2),
    "HPSS 31 + RFL (defocus, alpha 1)": (62.1, 45.3, 56.5, 72.7, 56.9, 63.2),
    "HPSS 101 + RFL (defocus, alpha 1)": (61.9, 44.9, 56.2, 72.5, 57.1, 63.2),
    "HPSS 201 + RFL (defocus, alpha 1)": (62.5, 44.2, 56.4, 71.6, 55.0, 61.6),
    "HPSS 31 + RFL (RCE, alpha 0.5)": (60.2, 40.3, 53.6, 69.9, 56.8, 62.0),
    "HPSS 101 + RFL (RCE, alpha 0.5)": (61.0, 44.0, 55.3, 68.5, 56.1, 61.1),
    "HPSS 201 + RFL (RCE, alpha 0.5)": (60.2, 44.9, 55.1, 69.3, 56.3, 61.5),
    "HPSS 31 + RFL (RCE, alpha 1)": (58.3, 38.6, 51.8, 69.1, 56.7, 61.7),
    "HPSS 101 + RFL (RCE, alpha 1)": (60.5, 44.2, 55.1, 70.3, 56.4, 61.9),
    "HPSS 201 + RFL (RCE, alpha 1)": (61.3, 45.4, 56.0, 70.3, 57.0, 62.3),
    "SDBD 31 + DLDS": (46.4, 46.5, 46.4, 63.8, 53.7, 57.7),
    "SDBD 101 + DLDS": (62.5, 59.7, 61.5, 65.1, 56.4, 59.8),
    "SDBD 201 + DLDS": (63.0, 61.9, 62.6, 65.1, 56.1, 59.6),
    "SDBD 31 + RFL (defocus, alpha 1)": (64.5, 48.6, 59.2, 71.9, 57.7, 63.3),
    "SDBD 101 + RFL (defocus, alpha 1)": (65.5, 49.7, 60.3, 73.6, 56.1, 63.0),
    "SDBD 201 + RFL (defocus, alpha 1)": (66.1, 50.0, 60.7, 70.7, 56.1, 61.9),
    "SDBD 31 + RFL (RCE, alpha 0.5)": (60.5, 55.9, 59.0, 61.2, 53.5, 56.6),
    "SDBD 101 + RFL (RCE, alpha 0.5)": (63.7, 60.0, 62.5, 70.2, 58.1, 63.0),
    "SDBD 201 + RFL (RCE, alpha 0.5)": (64.3, 61.8, 63.5, 70.6, 59.3, 63.8),
    "SDBD 31 + RFL (RCE, alpha 1)": (54.2, 51.5, 53.3, 66.1, 58.5, 61.6),
    "SDBD 101 + RFL (RCE, alpha 1)": (63.8, 61.7, 63.1, 71.4, 57.5, 63.0),
    "SDBD 201 + RFL (RCE, alpha 1)": (64.4, 62.2, 63.7, 70.9, 58.7, 63.6),
    "Scalogram": (65.7, 46.0, 59.1),
    "Scalogram [-1 0 1]": (62.8, 59.2, 61.6),
    "Scalogram 3-way SDBD 201": (67.9, 49.9, 61.9),
    "Scalogram 3-way SDBD 201 + DLDS": (64.1, 60.2, 62.8),
    "Scalogram 3-way SDBD 201 + bin mask": (67.6, 51.6, 62.3),
    "Scalogram 3-way SDBD 201 + RFL (RCE, alpha 1)": (66.0, 61.0, 64.3),
}


def accuracy(name: str, dataset: str) -> tuple[float, ...]:
    """Seen, unseen and overall on `device` or `city`; empty if the papers give none."""
    figures = ACCURACY.get(name, ())
    return {"device": figures[:3], "city": figures[3:]}.get(dataset, ())


def describe(settings: Record, omit: Collection[str] = ()) -> str:
    """A name made from every setting, so that an edited row cannot pass for a published one."""
    rest = dict(settings)
    feature, size = rest.pop("feature"), rest.pop("size")
    loss, alpha = rest.pop("aux_loss"), rest.pop("alpha")
    parts = [WORDS.get(feature, feature)]
    if size:
        parts[0] += f" {size}"
    if rest.pop("dlds"):
        parts.append("DLDS")
    if rest.pop("mask_long"):
        parts.append("bin mask")
    if loss != "none":
        parts.append(f"RFL ({WORDS.get(loss, loss)}, alpha {alpha:g})")
    if rest.pop("mixstyle"):
        parts.append("Freq-MixStyle")

    recipe = REPORT_RECIPE if feature.startswith("scalogram") else PAPER_RECIPE
    usual = defaults() | recipe
    for name, value in as_saved(rest).items():
        is_usual = name in usual and value == usual[name]
        if name != "seed" and name not in omit and not is_usual:
            parts.append(name if value is True else f"{name}={value}")
    return " + ".join(parts)


def name_of(system: str) -> str:
    return describe(asdict(SYSTEMS[system]))
