"""Loading and validating a dataset: from disk or, if its audio is missing, from a cached manifest.

A manifest, clips-DIGEST-PATH_DIGEST.json in the cache, lists one version of a dataset's clips with
their checksums and lengths. While no file is modified, the audio need not be decoded again.
"""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

import data
from data import Clip
from support import audio, clip_tables, snapshots, utils
from support.cli import Options
from support.utils import UserError, fold_case, hash_values, log
from systems import Settings, get_paper_datasets

type Manifest = dict[str, Any]

TAU_TITLES = {"device": "Multi-Device", "city": "Multi-City"}  # --dataset -> name in the paper
TAU_DIRECTORIES = {
    "device": "TAU-urban-acoustic-scenes-2020-mobile-development",
    "city": "TAU-urban-acoustic-scenes-2019-development",
    "evaluation": "TAU-urban-acoustic-scenes-2020-mobile-evaluation",
}
TAU_SAMPLE_RATES = {"device": 44100, "city": 48000}  # of their files
# hash_clips of the complete official tables: two versions of Multi-Device, and Multi-City.
OFFICIAL_DIGESTS = {
    "device": ("e5381cc9cb554527", "8324d8f050e5e07c"),
    "city": ("679c19c044eca4a8",),
}
DOWNLOAD_DIRECTORY = ".unpacking"  # exists inside a TAU set until its download is complete
TAU_HINT = (
    "`python tools/download.py device city` downloads the TAU sets, --datasets names a directory"
    " that has them, and `bash run_all.sh --demo` creates --dataset datasets/synthetic-demo"
)
SPLITS = ("train", "val", "test")


class AudioInfo(NamedTuple):
    checksum: str
    sample_count: int  # after resampling to Dataset.sample_rate
    sample_rate: int = 0  # of the file; 0 in a manifest of release 2.0.0


@dataclass(frozen=True)
class Dataset:
    name: str  # device, city, or derived from the path
    path: Path  # the directory, or the clip table that --dataset named
    argument: str  # the value of --dataset
    clips: list[Clip]
    audio_info: dict[str, AudioInfo]  # by clip name; select_clips leaves it complete
    has_audio: bool

    @property
    def sample_rate(self) -> int:
        return data.get_sample_rate(self.name)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({clip.label for clip in self.clips}, key=fold_case)

    @cached_property
    def domain_field(self) -> str:
        return data.get_domain_field(self.name, self.clips)

    @cached_property
    def digest(self) -> str:
        """A hash of the clips and their bytes, which is the same for a copy at another path."""
        contents = [self.audio_info[clip.name][:2] for clip in self.clips]
        return hash_values(hash_values(hash_clips(self.clips), self.sample_rate), contents)

    @cached_property
    def cache_order(self) -> list[str]:
        """The clip names in the order of the feature cache, which no split changes."""
        return sorted(self.audio_info, key=lambda name: (fold_case(name), name))

    @cached_property
    def audio_digest(self) -> str:
        return hash_values(self.sample_rate, [self.audio_info[n][:2] for n in self.cache_order])

    def get_split(self, split: str) -> list[Clip]:
        return data.select_split(self.clips, split)

    def get_labels(self, split: str) -> np.ndarray:
        """Return the class index of each clip in `split`."""
        indices = {label: index for index, label in enumerate(self.classes)}
        return np.array([indices[clip.label] for clip in self.get_split(split)], np.int64)

    def get_domains(self, split: str) -> list[str]:
        return data.get_domains(self.get_split(split), self.domain_field)

    def select_clips(self, settings: Settings) -> Self:
        """Return the subset that a run with these settings trains on and scores."""
        clips = sort_clips(data.select_run_clips(self.name, self.clips, settings.validate))
        for split in ["train"] if settings.all_clips else ["train", "test"]:
            if not data.select_split(clips, split):
                raise UserError(f"{self.path} has no {split} clips; add some to that split")
        train_labels = {clip.label for clip in data.select_split(clips, "train")}
        for clip in clips:
            if clip.label not in train_labels:
                raise UserError(
                    f"{self.path}: {clip.name} has the label '{clip.label}', which no training"
                    " clip has; correct it or add training clips"
                )
        if len(train_labels) < 2:
            raise UserError(f"{self.path} has only one class; add another")
        return replace(self, clips=clips)


def sort_clips(clips: list[Clip]) -> list[Clip]:
    return sorted(clips, key=lambda clip: (SPLITS.index(clip.split), fold_case(clip.name)))


def hash_clips(clips: list[Clip]) -> str:
    return hash_values(fold_case("\n".join("\t".join(clip) for clip in clips)))


def get_audio_directory(path: Path) -> Path:
    """Return the directory to which the clip names of the dataset at `path` are relative."""
    return path.parent if os.path.isfile(path) else path


def get_pointer_path(directory: Path) -> Path:
    """Return the text file that names a TAU set's real path. Windows and Drive refuse symlinks."""
    return directory.with_name(f"{directory.name}.location")


def follow_pointer(directory: Path) -> Path:
    if not directory.exists() and get_pointer_path(directory).is_file():
        return Path(get_pointer_path(directory).read_text(errors="surrogateescape"))
    return directory


def resolve_dataset(argument: str, datasets_directory: Path) -> tuple[str, Path]:
    """Return the name and the absolute path for a value of --dataset."""
    if argument in TAU_TITLES:
        return argument, follow_pointer(datasets_directory / TAU_DIRECTORIES[argument]).resolve()
    path = Path(argument)
    if path.is_file() or (path.suffix.lower() in clip_tables.TABLE_SUFFIXES and not path.exists()):
        directory = path.parent.resolve()  # the clips are beside the table, even if it is a link
        return f"{directory.name}-{path.stem}", directory / path.name
    path = path.resolve()
    return f"{path.name}-folder" if path.name.lower() in TAU_TITLES else path.name, path


@snapshots.ignore_reads()
def list_default_datasets(system: str, options: Options) -> list[str]:
    """Return the TAU sets on disk or in the cache, preferring those that `system` was run on."""
    names = {
        name for name in TAU_TITLES if any(resolve_dataset(name, options.datasets)[1].glob("*"))
    }
    if len(names) < len(TAU_TITLES):
        names |= {manifest["name"] for manifest in load_manifests(options.cache)}
    available = [name for name in TAU_TITLES if name in names]
    paper_datasets = get_paper_datasets(system)
    return [name for name in available if name in paper_datasets] or available or paper_datasets


def has_layout(directory: Path) -> bool:
    """Return whether `directory` is a dataset. A train/ alone may be a class."""
    splits = set(clip_tables.find_split_directories(directory).values())
    has_folds = (directory / "evaluation_setup").is_dir()
    return has_folds or bool(splits - {"train"} or clip_tables.find_split_tables(directory))


def read_clips(name: str, path: Path, all_clips: bool) -> list[Clip]:
    """Read TAU's layout, a clip table or SPLIT/CLASS/ directories, in that order of precedence.
    Return no clips if the dataset is absent or its download is incomplete."""
    if not os.path.exists(path) or (path / DOWNLOAD_DIRECTORY).exists():
        return []
    tables = [path] if path.is_file() else clip_tables.find_split_tables(path)
    if name == "city" and (path / "meta.csv").exists():
        return data.read_split(path, "meta", "test")  # data.split_by_city assigns the splits
    if (path / "evaluation_setup").is_dir():
        for table in tables:
            log(f"{table} is not used, as evaluation_setup/ comes first; --dataset can name it")
        return data.official_fold(path, all_clips)
    if len(tables) > 1:
        raise UserError(f"{tables[0]} and {tables[1].name} are both clip tables; name one")
    if tables:
        directory, columns = tables[0].parent, clip_tables.COLUMNS
        return parse_rows(clip_tables.read_clip_table(tables[0], directory, columns, ["domain"]))
    if clip_tables.find_split_directories(path):
        return parse_rows(clip_tables.read_split_directories(path))
    for child in audio.list_directory(path):
        if child.is_dir() and has_layout(child):
            raise UserError(f"the dataset is one directory down, in {child}; name that path")
    if audio.list_audio_files(path):
        raise UserError(
            f"{path} needs a UTF-8 .csv table with the columns filename, scene_label and split, or"
            " the directories train/CLASS/ and test/CLASS/; a random split could put chunks of one"
            " recording into both"
        )
    return []


def parse_rows(rows: list[clip_tables.Row]) -> list[Clip]:
    clips = []
    for row in rows:
        split, domain = row.get("split", "test"), fold_case(row.get("domain", ""))
        clips.append(Clip(row["filename"], row["scene_label"], split, domain=domain))
    return clips


def normalise_clips(name: str, clips: list[Clip], all_clips: bool) -> list[Clip]:
    """Assign splits, sort, and merge labels that differ in case under the commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(clip.label for clip in clips).most_common():
        spellings.setdefault(fold_case(label), label)
    clips = [clip._replace(label=spellings[fold_case(clip.label)]) for clip in clips]
    return sort_clips(data.assign_splits(name, clips, all_clips))


def get_missing_reason(path: Path, clips: list[Clip]) -> str:
    """Return why the dataset has no audio, or "" if at least one clip exists."""
    directory = get_audio_directory(path)
    if not clips:
        return f"no clip was found in {path}"
    if not any(os.path.exists(directory / clip.name) for clip in clips):
        return (
            f"no clip was found for {path}: names are relative to {directory}, so the first would"
            f" be {directory / clips[0].name}"
        )
    return ""


def check_leakage(directory: Path, clips: list[Clip]) -> None:
    """Raise UserError if a clip is listed twice or a location is in two splits."""
    first_by_name: dict[str, Clip] = {}
    first_by_location: dict[str, Clip] = {}
    for clip in clips:
        first = first_by_name.setdefault(clip.name, clip)
        if first is not clip:
            raise UserError(
                f"{directory / clip.name} is listed twice ({first.split}, {clip.split});"
                " list it once"
            )
        first = first_by_location.setdefault(clip.location, clip)
        if clip.location and first.split != clip.split:
            raise UserError(
                f"{directory / clip.name} ({clip.split}) and {first.name} ({first.split}) are from"
                f" one location, {clip.location}; keep each location in one split"
            )


def inspect_clip(dataset_name: str, path: Path) -> AudioInfo:
    """Decode the whole file, and check a TAU clip's sample rate and duration."""
    sample_count, sample_rate = 0, 0
    for samples, block_rate in audio.read_blocks(path, audio.MAX_CLIP_MINUTES):
        sample_count, sample_rate = sample_count + len(samples), block_rate
    seconds, expected_rate = sample_count / sample_rate, TAU_SAMPLE_RATES.get(dataset_name)
    if expected_rate and (sample_rate != expected_rate or abs(seconds - 10) > 0.1):
        raise UserError(
            f"{path} is {seconds:.1f} s at {sample_rate} Hz, but --dataset={dataset_name} has 10 s"
            f" at {expected_rate} Hz; name any other set, such as TAU 2022, by its directory"
        )
    resampled_count = math.ceil(sample_count * data.get_sample_rate(dataset_name) / sample_rate)
    return AudioInfo(utils.hash_file(path), resampled_count, sample_rate)


def inspect_clips(name: str, directory: Path, clips: list[Clip]) -> dict[str, AudioInfo]:
    """Decode every clip. Outside TAU, reject copies in two splits, unless they are silent."""
    with ThreadPoolExecutor(utils.get_cpu_count()) as pool:
        outcomes = pool.map(partial(inspect_clip, name), [directory / clip.name for clip in clips])
        infos = list(utils.show_progress(outcomes, "checking audio", len(clips), "clip"))
    first_by_checksum: dict[str, Clip] = {}
    for clip, info in zip(clips, infos, strict=True):
        first = first_by_checksum.setdefault(info.checksum, clip)
        if first.split != clip.split and name not in TAU_TITLES:
            if audio.read_file(directory / clip.name)[0].any():
                raise UserError(
                    f"{directory / clip.name} ({clip.split}) is a copy of {first.name}"
                    f" ({first.split}); leave one of them out"
                )
    return {clip.name: info for clip, info in zip(clips, infos, strict=True)}


@snapshots.ignore_reads()
def load_dataset(argument: str, settings: Settings, options: Options) -> Dataset:
    """Load and validate the dataset that --dataset names, and store its manifest in the cache."""
    name, path = resolve_dataset(argument, options.datasets)
    directory, argument = get_audio_directory(path), Path(argument).as_posix()
    clips = normalise_clips(name, read_clips(name, path, settings.all_clips), settings.all_clips)
    if get_missing_reason(path, clips):
        return load_cached_dataset(argument, clips, settings.all_clips, options)
    check_leakage(directory, clips)

    file_states = []
    for clip in clips:
        try:
            status = os.stat(os.path.join(directory, clip.name))
        except OSError:
            raise UserError(f"{directory / clip.name} is listed but missing; restore it") from None
        file_states.append((clip.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    state_digest = hash_values(hash_clips(clips), data.get_sample_rate(name), file_states)
    path_digest = hash_values(str(path), name, settings.all_clips)
    manifests = load_manifests(options.cache, f"clips-*-{path_digest}.json")
    if manifests and manifests[0]["stamp"] == state_digest:
        return Dataset(name, path, argument, clips, parse_audio_info(manifests[0]), has_audio=True)

    audio_info = inspect_clips(name, directory, clips)
    dataset = Dataset(name, path, argument, clips, audio_info, has_audio=True)
    manifest = {
        "name": name,
        "source": str(path),
        "typed": argument,
        "rate": dataset.sample_rate,
        "all_clips": settings.all_clips,
        "written": utils.get_timestamp(),
        "stamp": state_digest,
        "audio_key": dataset.audio_digest,
        "clips": clips,
        "audio": audio_info,
    }
    with utils.allow_read_only():
        manifest_path = options.cache / f"clips-{dataset.digest}-{path_digest}.json"
        utils.write_atomically(manifest_path, json.dumps(manifest).encode())
    return dataset


def load_manifests(cache_directory: Path, pattern: str = "clips-*.json") -> list[Manifest]:
    """Return the manifests that match `pattern`, newest first."""
    manifests = []
    for path in sorted(cache_directory.glob(pattern)):
        try:
            manifests.append(json.loads(path.read_bytes()))
        except ValueError:
            log(f"warning: {path} is damaged; copy it again, or delete it")
    return sorted(manifests, key=lambda manifest: manifest.get("written", ""), reverse=True)


def parse_audio_info(manifest: Manifest) -> dict[str, AudioInfo]:
    return {name: AudioInfo(*values) for name, values in manifest["audio"].items()}


def load_cached_dataset(
    argument: str, listed_clips: list[Clip], all_clips: bool, options: Options
) -> Dataset:
    """Load a dataset without audio from its newest manifest that has features. If its clip table
    still exists, the manifest must have the same `listed_clips`."""
    name, path = resolve_dataset(argument, options.datasets)
    manifests = [m for m in load_manifests(options.cache) if m["all_clips"] == all_clips]
    manifests = [m for m in manifests if m["rate"] == data.get_sample_rate(m["name"])]
    keys = [m["name"] if m["name"] in TAU_TITLES else m["source"] for m in manifests]
    key = name if name in TAU_TITLES else str(path)
    matches = [manifest for manifest, other in zip(manifests, keys, strict=True) if other == key]
    matches = matches or [manifest for manifest in manifests if manifest.get("typed") == argument]
    matches.sort(key=lambda m: not any(options.cache.glob(f"*-{m['audio_key']}-*.f16")))

    for manifest in matches:
        # Device, city and location are derived again, as older releases parsed fewer names.
        clips = [Clip(*row)._replace(device="", city="", location="") for row in manifest["clips"]]
        clips = normalise_clips(manifest["name"], clips, all_clips)
        if not listed_clips or hash_clips(clips) == hash_clips(listed_clips):
            log(f"{path} has no audio, so its clips come from the manifest in {options.cache}")
            stored_path, audio_info = Path(manifest["source"]), parse_audio_info(manifest)
            check_leakage(stored_path, clips)
            return Dataset(manifest["name"], stored_path, argument, clips, audio_info, False)

    message = get_missing_reason(path, listed_clips)
    if matches:
        raise UserError(f"{message}; the manifest in {options.cache} is of another clip table")
    if keys and not listed_clips:
        message += f", and {options.cache} has only {', '.join(sorted(set(keys)))}"
    hint = "--dataset takes device, city, a directory or a clip table"
    raise UserError(f"{message}; {TAU_HINT if name in TAU_TITLES else hint}")


def load_test_clips(argument: str, datasets_directory: Path) -> tuple[Path, list[Clip]]:
    """Return the audio directory and the clips for `evaluate.py --test`: those of a clip table,
    of CLASS/ directories, or of a dataset's test split."""
    name, path = resolve_dataset(argument, datasets_directory)
    directory = get_audio_directory(path)
    if path.is_file():
        columns, optional_columns = clip_tables.COLUMNS[:2], ["split", "domain"]
        clips = parse_rows(clip_tables.read_clip_table(path, directory, columns, optional_columns))
    elif path.is_dir() and name != "city" and not has_layout(path):
        clips = parse_rows(clip_tables.read_class_directories(path, path, "test"))
    else:
        clips = read_clips(name, path, all_clips=False)
    if reason := get_missing_reason(path, clips):
        raise UserError(reason)
    clips = data.select_split(normalise_clips(name, clips, all_clips=False), "test")
    if not clips:
        raise UserError(f"{path} has no test clips; add some to that split")
    check_leakage(directory, clips)
    return directory, clips
