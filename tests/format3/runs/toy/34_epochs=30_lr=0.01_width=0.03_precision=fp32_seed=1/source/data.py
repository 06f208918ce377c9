"""Which clips train and which are scored (section II), and what the network is shown of them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.common import UserError
from support.lists import read_labels
from systems import Settings

TRAIN_CITIES = ("vienna", "stockholm", "prague")
SHARED_CITIES = ("london", "lyon", "milan", "paris")  # Lisbon, Helsinki and Barcelona only test

# TAU's files are named scene-city-location-segment-device.wav; the 2022 set has a piece's digit
# before the device. A date or a time is no city and no device, so both need a letter.
WORD = r"[^-]*?[^\W\d_][^-]*"
AFTER_SCENE = re.compile(
    rf"[^-]*-(?P<city>{WORD})-(?P<location>[^-]+)-\d+(-\d)?-(?P<device>{WORD})"
)


class Clip(NamedTuple):
    name: str  # relative to the dataset's folder
    label: str
    split: str  # train, val or test
    device: str = ""
    city: str = ""
    place: str = ""  # the location; its clips are not independent
    domain: str = ""  # from a list's column of that name


def sample_rate(dataset: str) -> int:
    """The rate at which features are taken. Other audio is resampled."""
    return 48000 if dataset == "city" else 44100


def with_origin(clip: Clip) -> Clip:
    """With its device, city and location, if its name gives them in TAU's way."""
    stem = clip.name.rpartition("/")[2].rpartition(".")[0].lower()
    parts = AFTER_SCENE.fullmatch(stem.removeprefix(clip.label.lower()))  # which may have hyphens
    if not parts:
        return clip
    place = f"{parts['city']}-{parts['location']}"
    return Clip(
        clip.name, clip.label, clip.split, parts["device"], parts["city"], place, clip.domain
    )


def listed(root: Path, list_name: str, split: str) -> list[Clip]:
    return [Clip(name, label, split) for name, label in read_labels(root, list_name)]


def official_fold(root: Path, all_clips: bool) -> list[Clip]:
    """Section II-A: the split of Multi-Device, and of any set that is laid out like it."""
    if all_clips and (root / "meta.csv").exists():  # which has clips that the fold leaves out
        return listed(root, "meta", "train")
    train = listed(root, "evaluation_setup/fold1_train", "train")
    test = listed(root, "evaluation_setup/fold1_evaluate", "test")
    return train + test


def city_split(clips: list[Clip]) -> list[Clip]:
    """Section II-B. In the shared cities, every other location of each scene trains."""
    shared: dict[str, set[str]] = {}
    for clip in clips:
        if clip.city in SHARED_CITIES:
            shared.setdefault(clip.label, set()).add(clip.place)
    training = set()
    for places in shared.values():
        training.update(sorted(places)[::2])

    split = []
    for clip in clips:
        trains = clip.city in TRAIN_CITIES or clip.place in training
        split.append(clip._replace(split="train" if trains else "test"))
    return split


def arranged(dataset: str, clips: list[Clip], all_clips: bool) -> list[Clip]:
    """A dataset's clips as its lists or folders give them -> with their origins and sides."""
    clips = [with_origin(clip) for clip in clips]
    if all_clips:
        return [clip._replace(split="train") for clip in clips]
    return city_split(clips) if dataset == "city" else clips


def side(clips: list[Clip], split: str) -> list[Clip]:
    return [clip for clip in clips if clip.split == split]


def run_clips(dataset: str, clips: list[Clip], validate: bool) -> list[Clip]:
    """The clips that one run trains on and scores. With `validate`, its "test" side is the
    validation clips, and no real test clip is in it."""
    train, val = side(clips, "train"), side(clips, "val")
    if not validate:
        return train + side(clips, "test")
    if not val:
        train, val = hold_out(dataset, train)
    return train + [clip._replace(split="test") for clip in val]


def hold_out(dataset: str, training: list[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Sets aside every fifth location, scene by scene, and the rarest device or city as the unseen
    one. Devices share recordings, so that device's clips at training locations are left out."""
    if not all(clip.place for clip in training):
        raise UserError(
            f"--validate needs val clips in {dataset} (a val/ folder, or the split 'val' in its"
            " list), or files named scene-city-location-segment-device.wav"
        )
    by_scene = sorted(training, key=lambda clip: (clip.label, clip.place))
    places = list(dict.fromkeys(clip.place for clip in by_scene))
    held_out = set(places[::5])
    train = [clip for clip in training if clip.place not in held_out]

    field = domain_field(dataset, training)
    counts = Counter(domains(training, field))
    if len(counts) > 1:
        rarest = min(counts, key=lambda name: (counts[name], name))
        train = [clip for clip in train if getattr(clip, field) != rarest]

    trained = {clip.place for clip in train}
    return train, [clip for clip in training if clip.place not in trained]


def domain_field(dataset: str, clips: list[Clip]) -> str:
    """The field of Clip that makes a test clip seen or unseen; empty if there is none."""
    fields = ["city"] if dataset == "city" else ["domain", "device"]
    for field in fields:
        if all(getattr(clip, field) for clip in clips):
            return field
    return ""


def domains(clips: list[Clip], field: str) -> list[str]:
    """Each clip's device, city or domain. With no such field, all share one without a name."""
    return [getattr(clip, field) if field else "" for clip in clips]


def seen(train: list[Clip], test: list[Clip], field: str) -> np.ndarray:
    """For each test clip, whether any training clip has its device, city or domain."""
    trained = set(domains(train, field))
    return np.array([domain in trained for domain in domains(test, field)], bool)


def kept_components(count: int, settings: Settings) -> list[int]:
    """Section VI-B: DLDS discards the first component, which holds the long-duration sounds."""
    components = list(range(count))
    return components[1:] if settings.dlds else components


def normalisation(
    statistics: np.ndarray, frames: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Section III-B: the mean and scale that take each bin of the training clips to [-1, 1].
    `statistics` come from features.prepare_clip, and models.Network applies the result."""
    sums, minima, maxima = statistics.astype(np.float64).swapaxes(0, 1)  # (clips, inputs, 128)
    mean = sums.sum(axis=0) / frames.sum()
    low, high = minima.min(axis=0), maxima.max(axis=0)
    reach = np.maximum(high - mean, mean - low)
    scale = 1 / np.where(high > low, reach, np.inf)  # a constant bin becomes 0
    if settings.mask_long:  # report, system D
        scale[0, :15] = 0
        scale[0, -36:] = 0
    return mean[..., None], scale[..., None]  # (inputs, 128, 1)
