"""Settings, and one row per system. A new field is a new option; a new row is a new system."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Settings:
    feature: str = "logmel"  # a key of features.FEATURES
    size: int = 0  # of the median filter, in frames; odd. With 201, sounds over 1 s are long
    dlds: bool = False  # discard the long-duration component, S_long (section VI-B)
    mask_long: bool = False  # zero S_long's lowest 15 and highest 36 bins (report, system D)
    aux_loss: str = "none"  # a key of losses.AUXILIARY: robust feature learning (section VII)
    alpha: float = 1.0  # of the auxiliary loss, from 0 to 1
    mixstyle: bool = False  # Freq-MixStyle (Schmid et al., 2022)
    time_pool: bool = False  # average the convolutions' output over time
    cosine: bool = False  # warm up to 3 x lr, then follow a cosine, in place of halving
    weight_decay: float = 1e-4  # Adam's coupled L2 penalty
    batch_size: int = 100  # segments
    epochs: int = 40
    lr: float = 1e-4  # the initial learning rate
    width: float = 1.0  # scales every hidden layer; 0.25 suits a laptop
    precision: str = "auto"  # or bf16, fp16, fp32
    all_clips: bool = False  # train on the test clips too, as for a submission
    validate: bool = False  # score held-out training clips, and no test clip
    tag: str = ""  # a label of your own, for the run directory and the table
    seed: int = 0


ReportSettings = partial(Settings, weight_decay=1.5e-3)  # as in the DCASE 2020 report

SYSTEMS = {
    # The paper's Tables II and III, as Settings(feature, size, ...)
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
    # The report's Table 2
    "R": ReportSettings("scalogram"),
    "A": ReportSettings("scalogram_diff"),
    "B": ReportSettings("scalogram_sdbd", 201),
    "C": ReportSettings("scalogram_sdbd", 201, dlds=True),
    "D": ReportSettings("scalogram_sdbd", 201, mask_long=True),
    "E": ReportSettings("scalogram_sdbd", 201, aux_loss="rce", alpha=1.0),
    # Beyond the papers
    "X1": Settings("logmel", mixstyle=True),
    "X2": Settings("sdbd", 201, mixstyle=True),
    "X3": Settings("sdbd", 201, mixstyle=True, time_pool=True, cosine=True),
}

PAPER = [str(number) for number in range(1, 35)]
REPORT = ["R", "A", "B", "C", "D", "E"]
TABLES = {
    "Table II": PAPER[:9],
    "Table III": PAPER[:1] + PAPER[9:],
    "DCASE 2020 report, Table 2": REPORT,
}


def get_paper_datasets(system: str) -> list[str]:
    """Return the datasets on which the papers evaluate `system`."""
    return ["device"] if system in REPORT else ["device", "city"]
