"""Which clips train and which are scored (section II), and what the network is shown of them."""

from collections import Counter

import numpy as np

import features
from support import catalogue
from support.common import UserError
from support.dataset import Clip, Dataset, Folders
from support.feature import Feature
from systems import Settings

TRAIN_CITIES = ("vienna", "stockholm", "prague")
SHARED_CITIES = ("london", "lyon", "milan", "paris")  # Lisbon, Helsinki and Barcelona only test


def load(spec: str, folders: Folders, all_clips: bool = False) -> Dataset:
    """`spec` is device, city, a folder or a list. With `all_clips`, every labelled clip trains."""
    rate = 48000 if spec == "city" else 44100
    dataset = catalogue.listed(spec, rate, folders, all_clips)
    if all_clips:
        dataset = dataset.with_clips([clip._replace(split="train") for clip in dataset.clips])
    elif spec == "city":
        dataset = dataset.with_clips(city_split(dataset.clips))
    return catalogue.checked(dataset, folders.cache, all_clips)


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


def domain_field(dataset: Dataset) -> str:
    """The field of Clip that makes a test clip seen or unseen; empty if there is none."""
    if dataset.name == "city":
        return "city"
    for field in "domain", "device":
        if all(getattr(clip, field) for clip in dataset.clips):
            return field
    return ""


def seen(dataset: Dataset) -> np.ndarray:
    """For each test clip, whether any training clip has its device, city or domain."""
    field = domain_field(dataset)
    if not field:
        return np.ones(len(dataset.side("test")), bool)
    trained = {getattr(clip, field) for clip in dataset.side("train")}
    return np.array([getattr(clip, field) in trained for clip in dataset.side("test")], bool)


def split(dataset: Dataset, validate: bool) -> Dataset:
    """The clips that one run trains on and scores. With `validate`, its "test" side is the
    validation clips, and no real test clip is in it."""
    train, val = dataset.side("train"), dataset.side("val")
    if not dataset.clips:  # a TAU set that is yet to be fetched
        return dataset
    if not validate:
        return dataset.with_clips(train + dataset.side("test")) if val else dataset
    if not val:
        train, val = hold_out(dataset.with_clips(train))
    return dataset.with_clips(train + [clip._replace(split="test") for clip in val])


def hold_out(training: Dataset) -> tuple[list[Clip], list[Clip]]:
    """Sets aside every fifth location, scene by scene, and the rarest device or city as the unseen
    one. Devices share recordings, so that device's clips at training locations are left out."""
    if not all(clip.place for clip in training.clips):
        raise UserError(
            f"--validate needs val clips in {training.source} (a val/ folder, or the split 'val' in"
            " its list), or files named scene-city-location-segment-device.wav"
        )
    by_scene = sorted(training.clips, key=lambda clip: (clip.label, clip.place))
    places = list(dict.fromkeys(clip.place for clip in by_scene))
    held_out = set(places[::5])
    train = [clip for clip in training.clips if clip.place not in held_out]

    field = domain_field(training)
    counts = Counter(getattr(clip, field) for clip in training.clips)
    if len(counts) > 1:
        rarest = min(counts, key=lambda name: (counts[name], name))
        train = [clip for clip in train if getattr(clip, field) != rarest]

    trained = {clip.place for clip in train}
    return train, [clip for clip in training.clips if clip.place not in trained]


def feature_of(dataset: Dataset, settings: Settings) -> Feature:
    """For the cache, which calls `load` and then `prepare` on each clip, and keeps the result."""
    return Feature(
        dataset,
        settings.feature,
        settings.size,
        load=features.load_audio,
        prepare=features.prepare_clip,
        frame_count=features.frame_count,
    )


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
