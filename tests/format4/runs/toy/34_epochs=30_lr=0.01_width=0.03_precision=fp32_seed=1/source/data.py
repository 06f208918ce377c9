"""Which clips train and which are scored (section II), and how their features are normalised."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.clip_tables import read_labels
from support.utils import UserError
from systems import Settings

TRAIN_CITIES = ("vienna", "stockholm", "prague")
SHARED_CITIES = ("london", "lyon", "milan", "paris")  # Lisbon, Helsinki and Barcelona only test

# TAU's files are named scene-city-location-segment-device.wav; the 2022 set has a chunk index
# before the device. A city and a device must contain a letter, so that dates do not match.
WORD_PATTERN = r"[^-]*?[^\W\d_][^-]*"
ORIGIN_PATTERN = re.compile(
    rf"[^-]*-(?P<city>{WORD_PATTERN})-(?P<location>[^-]+)-\d+(-\d)?-(?P<device>{WORD_PATTERN})"
)


class Clip(NamedTuple):
    name: str  # relative to the dataset's directory
    label: str
    split: str  # train, val or test
    device: str = ""
    city: str = ""
    location: str = ""  # clips of one location are not independent
    domain: str = ""  # from a clip table's column of that name


def get_sample_rate(dataset_name: str) -> int:
    """Return the rate at which features are extracted. Other audio is resampled."""
    return 48000 if dataset_name == "city" else 44100


def add_origin(clip: Clip) -> Clip:
    """Return `clip` with its device, city and location, if its name has TAU's form."""
    stem = clip.name.rpartition("/")[2].rpartition(".")[0].lower()
    match = ORIGIN_PATTERN.fullmatch(stem.removeprefix(clip.label.lower()))  # labels may have "-"
    if not match:
        return clip
    location = f"{match['city']}-{match['location']}"
    return clip._replace(device=match["device"], city=match["city"], location=location)


def read_split(root: Path, table_name: str, split: str) -> list[Clip]:
    return [Clip(name, label, split) for name, label in read_labels(root, table_name)]


def official_fold(root: Path, all_clips: bool) -> list[Clip]:
    """Return the split of Multi-Device (section II-A), or of any dataset with its layout."""
    if all_clips and (root / "meta.csv").exists():  # it has clips that the fold leaves out
        return read_split(root, "meta", "train")
    train = read_split(root, "evaluation_setup/fold1_train", "train")
    test = read_split(root, "evaluation_setup/fold1_evaluate", "test")
    return train + test


def split_by_city(clips: list[Clip]) -> list[Clip]:
    """Apply section II-B. In the shared cities, every other location of each scene trains."""
    shared_locations: dict[str, set[str]] = {}
    for clip in clips:
        if clip.city in SHARED_CITIES:
            shared_locations.setdefault(clip.label, set()).add(clip.location)
    train_locations = set()
    for locations in shared_locations.values():
        train_locations.update(sorted(locations)[::2])

    assigned_clips = []
    for clip in clips:
        is_train = clip.city in TRAIN_CITIES or clip.location in train_locations
        assigned_clips.append(clip._replace(split="train" if is_train else "test"))
    return assigned_clips


def assign_splits(dataset_name: str, clips: list[Clip], all_clips: bool) -> list[Clip]:
    """Return the clips of a table or directory with their origins and final splits."""
    clips = [add_origin(clip) for clip in clips]
    if all_clips:
        return [clip._replace(split="train") for clip in clips]
    return split_by_city(clips) if dataset_name == "city" else clips


def select_split(clips: list[Clip], split: str) -> list[Clip]:
    return [clip for clip in clips if clip.split == split]


def select_run_clips(dataset_name: str, clips: list[Clip], validate: bool) -> list[Clip]:
    """Return the clips that one run trains on and scores. With `validate`, the validation clips
    form its "test" split, and no real test clip is returned."""
    train, val = select_split(clips, "train"), select_split(clips, "val")
    if not validate:
        return train + select_split(clips, "test")
    if not val:
        train, val = hold_out_clips(dataset_name, train)
    return train + [clip._replace(split="test") for clip in val]


def hold_out_clips(dataset_name: str, clips: list[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Return (train, val). Every fifth location, scene by scene, is held out, and so is the rarest
    device or city. Devices share recordings, so its clips at training locations are dropped."""
    if not all(clip.location for clip in clips):
        raise UserError(
            f"--validate needs val clips in {dataset_name} (a val/ directory, or the split 'val' in"
            " its clip table), or files named scene-city-location-segment-device.wav"
        )
    sorted_clips = sorted(clips, key=lambda clip: (clip.label, clip.location))
    locations = list(dict.fromkeys(clip.location for clip in sorted_clips))
    val_locations = set(locations[::5])
    train = [clip for clip in clips if clip.location not in val_locations]

    field = get_domain_field(dataset_name, clips)
    counts = Counter(get_domains(clips, field))
    if len(counts) > 1:
        rarest = min(counts, key=lambda name: (counts[name], name))
        train = [clip for clip in train if getattr(clip, field) != rarest]

    train_locations = {clip.location for clip in train}
    return train, [clip for clip in clips if clip.location not in train_locations]


def get_domain_field(dataset_name: str, clips: list[Clip]) -> str:
    """Return the field of Clip that makes a test clip seen or unseen, or "" if there is none."""
    fields = ["city"] if dataset_name == "city" else ["domain", "device"]
    for field in fields:
        if all(getattr(clip, field) for clip in clips):
            return field
    return ""


def get_domains(clips: list[Clip], field: str) -> list[str]:
    """Return each clip's device, city or domain. Without a `field`, all have the domain ""."""
    return [getattr(clip, field) if field else "" for clip in clips]


def mark_seen(train: list[Clip], test: list[Clip], field: str) -> np.ndarray:
    """Return, for each test clip, whether a training clip has the same value of `field`."""
    train_domains = set(get_domains(train, field))
    return np.array([domain in train_domains for domain in get_domains(test, field)], bool)


def select_components(component_count: int, settings: Settings) -> list[int]:
    """Return the network's input components. DLDS discards the first, S_long (section VI-B)."""
    components = list(range(component_count))
    return components[1:] if settings.dlds else components


def compute_normalisation(
    statistics: np.ndarray, frame_counts: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and scale that map each bin of the training clips to [-1, 1] (section III-B).
    `statistics` come from features.prepare_clip, and models.Network applies the result."""
    sums, minima, maxima = statistics.astype(np.float64).swapaxes(0, 1)  # (clips, inputs, 128)
    mean = sums.sum(axis=0) / frame_counts.sum()
    low, high = minima.min(axis=0), maxima.max(axis=0)
    max_deviation = np.maximum(high - mean, mean - low)
    scale = 1 / np.where(high > low, max_deviation, np.inf)  # a constant bin becomes 0
    if settings.mask_long:  # report, system D
        scale[0, :15] = 0
        scale[0, -36:] = 0
    return mean[..., None], scale[..., None]  # (inputs, 128, 1)
