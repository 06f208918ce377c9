"""One row per system. A new system is one new row in SYSTEMS."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from common import UserError
from published import PAPER_RECIPE, REPORT_RECIPE


@dataclass(frozen=True)
class Settings:
    feature: str = "logmel"  # a key of features.FEATURES
    size: int = 0  # of the median filter, in frames
    dlds: bool = False  # discard the long-duration component (section VI-B)
    mask_long: bool = False  # zero its lowest 15 and highest 36 bins (report, system D)
    aux_loss: str = "none"  # a key of losses.AUXILIARY: robust feature learning (section VII)
    alpha: float = 1.0
    mixstyle: bool = False  # Freq-MixStyle (Schmid et al., 2022)
    weight_decay: float = 1e-4
    epochs: int = 40
    lr: float = 1e-4
    width: float = 1.0
    precision: str = "auto"
    all_clips: bool = False  # train on the test clips too, as for a submission
    seed: int = 0


report = partial(Settings, weight_decay=1.5e-3)

SYSTEMS = {
    "1": Settings("logmel"),
    "2": Settings("sdbd", 11),
    "3": Settings("sdbd", 31),
    "4": Settings("sdbd", 101),
    "5": Settings("sdbd", 201),
    "6": Settings("hpss", 11),
    "7": Settings("hpss", 31),
    "8": Settings("hpss", 101),
    "9": Settings("hpss", 201),
    "10": Settings("lsmn"),
    "11": Settings("hpss", 31, dlds=True),
    "12": Settings("hpss", 101, dlds=True),
    "13": Settings("hpss", 201, dlds=True),
    "14": Settings("hpss", 31, aux_loss="defocus", alpha=1.0),
    "15": Settings("hpss", 101, aux_loss="defocus", alpha=1.0),
    "16": Settings("hpss", 201, aux_loss="defocus", alpha=1.0),
    "17": Settings("hpss", 31, aux_loss="rce", alpha=0.5),
    "18": Settings("hpss", 101, aux_loss="rce", alpha=0.5),
    "19": Settings("hpss", 201, aux_loss="rce", alpha=0.5),
    "20": Settings("hpss", 31, aux_loss="rce", alpha=1.0),
    "21": Settings("hpss", 101, aux_loss="rce", alpha=1.0),
    "22": Settings("hpss", 201, aux_loss="rce", alpha=1.0),
    "23": Settings("sdbd", 31, dlds=True),
    "24": Settings("sdbd", 101, dlds=True),
    "25": Settings("sdbd", 201, dlds=True),
    "26": Settings("sdbd", 31, aux_loss="defocus", alpha=1.0),
    "27": Settings("sdbd", 101, aux_loss="defocus", alpha=1.0),
    "28": Settings("sdbd", 201, aux_loss="defocus", alpha=1.0),
    "29": Settings("sdbd", 31, aux_loss="rce", alpha=0.5),
    "30": Settings("sdbd", 101, aux_loss="rce", alpha=0.5),
    "31": Settings("sdbd", 201, aux_loss="rce", alpha=0.5),
    "32": Settings("sdbd", 31, aux_loss="rce", alpha=1.0),
    "33": Settings("sdbd", 101, aux_loss="rce", alpha=1.0),
    "34": Settings("sdbd", 201, aux_loss="rce", alpha=1.0),
    "R": report("scalogram"),
    "A": report("scalogram_diff"),
    "B": report("scalogram_sdbd", 201),
    "C": report("scalogram_sdbd", 201, dlds=True),
    "D": report("scalogram_sdbd", 201, mask_long=True),
    "E": report("scalogram_sdbd", 201, aux_loss="rce", alpha=1.0),
    "X1": Settings("logmel", mixstyle=True),
    "X2": Settings("sdbd", 201, mixstyle=True),
}

PAPER = [str(number) for number in range(1, 35)]
REPORT = ["R", "A", "B", "C", "D", "E"]  # on Multi-Device only
DEMO = ["1", "5", "25", "34"]
TABLES = {
    "Table II": PAPER[:9],
    "Table III": PAPER[:1] + PAPER[9:],
    "DCASE 2020 report, Table 2": REPORT,
    "Beyond the papers": ["X1", "X2"],
}

# Report, section 7: the four submissions, as ensembles of (system, alpha or None).
_A_TO_D = [(system, None) for system in "ABCD"]
_FIVE_E = [("E", alpha) for alpha in (0.0, 0.25, 0.5, 0.75, 1.0)]
SUBMISSIONS: list[list] = [[("E", 0.75)], _A_TO_D, _FIVE_E, [*_A_TO_D, *_FIVE_E]]

WORDS = {"logmel": "Baseline", "lsmn": "LSMN", "sdbd": "SDBD", "hpss": "HPSS", "rce": "RCE"}
WORDS |= {"scalogram": "Scalogram", "scalogram_diff": "Scalogram [-1 0 1]"}
WORDS |= {"scalogram_sdbd": "Scalogram 3-way SDBD"}


def system_id(text: str) -> str:
    """The ID as SYSTEMS spells it."""
    for system in SYSTEMS:
        if system.casefold() == text.casefold():
            return system
    raise UserError(f"there is no system '{text}'; `python train.py --list` prints the IDs")


def differences(settings: Settings, base: dict[str, Any]) -> list[str]:
    """Each setting but the seed that is not as in `base`, as name=value."""
    items = asdict(settings).items()
    return [f"{name}={value}" for name, value in items if name != "seed" and value != base[name]]


def describe(settings: Settings) -> str:
    """A name made from every setting, so that an edited row cannot pass for a published one."""
    feature, loss = (WORDS.get(word, word) for word in (settings.feature, settings.aux_loss))
    parts = [f"{feature} {settings.size}" if settings.size else feature]
    parts += ["DLDS"] * settings.dlds + ["bin mask"] * settings.mask_long
    parts += [f"RFL ({loss}, alpha {settings.alpha:g})"] * (loss != "none")
    parts += ["Freq-MixStyle"] * settings.mixstyle
    named = ("feature", "size", "dlds", "mask_long", "aux_loss", "alpha", "mixstyle")
    recipe = REPORT_RECIPE if settings.feature.startswith("scalogram") else PAPER_RECIPE
    base = asdict(Settings()) | recipe | {name: getattr(settings, name) for name in named}
    return " + ".join(parts + differences(settings, base))
