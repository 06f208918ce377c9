"""A dataset, from its folder or, if its audio is gone, from the cache's list of its clips.

The cache has a file clips-DIGEST-WHERE.json for each state in which it has seen a dataset. That
also spares a second check while no file is touched.
"""

import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

import data
from data import Clip
from support import checks, layouts, tau
from support.checks import Audio
from support.common import UserError, digest, fold, log, now, write
from support.layouts import NoAudio
from support.options import Folders
from support.tau import TAU

SPLITS = ("train", "val", "test")
type ClipList = dict[str, Any]  # the contents of such a file


@dataclass(frozen=True)
class Dataset:
    name: str  # device, city, or from the folder's name
    source: Path  # the folder, or the one list that was named
    typed: str  # what --dataset said
    rate: int
    clips: list[Clip]
    audio: dict[str, Audio]  # by clip name
    has_audio: bool  # on disk, and not only in the cache's list
    official: bool

    def for_run(self, validate: bool, all_clips: bool) -> Self:
        """With only the clips that such a run trains on and scores."""
        clips = data.run_clips(self.name, self.clips, validate)
        checks.check_sides(self.source, clips, needs_test=not all_clips)
        return self if clips == self.clips else replace(self, clips=ordered(clips))

    def side(self, split: str) -> list[Clip]:
        return data.side(self.clips, split)

    def labels(self, split: str) -> np.ndarray:
        """For each clip of that side, its class's index."""
        index = {label: number for number, label in enumerate(self.classes)}
        return np.array([index[clip.label] for clip in self.side(split)], np.int64)

    @cached_property
    def root(self) -> Path:
        return layouts.root_of(self.source)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({clip.label for clip in self.clips}, key=fold)

    @cached_property
    def shift(self) -> str:
        """What can be unseen: device, city or domain; empty if nothing can."""
        return data.domain_field(self.name, self.clips)

    @cached_property
    def domains(self) -> list[str]:
        """The devices, cities or domains that train."""
        return sorted(set(data.domains(self.side("train"), self.shift)))

    @cached_property
    def digest(self) -> str:
        """Of the lists and the files' bytes: a copy of the dataset has the same one."""
        contents = [self.audio[clip.name][:2] for clip in self.clips]
        return digest(digest(listing(self.clips), self.rate), contents)

    @cached_property
    def stored_order(self) -> list[str]:
        """The clips' names as the cache orders them, which is the same under every split."""
        return sorted(self.audio, key=lambda name: (fold(name), name))

    @cached_property
    def audio_key(self) -> str:
        return digest(self.rate, [self.audio[name][:2] for name in self.stored_order])


def ordered(clips: list[Clip]) -> list[Clip]:
    return sorted(clips, key=lambda clip: (SPLITS.index(clip.split), fold(clip.name)))


def listing(clips: list[Clip]) -> str:
    return digest(fold("\n".join("\t".join(clip) for clip in clips)))


def locate(spec: str, datasets: Path) -> tuple[str, Path]:
    """The name and the source of what --dataset says: device, city, a folder or a list."""
    if spec in TAU:
        return spec, tau.followed(datasets / tau.FOLDERS[spec]).resolve()
    path = Path(spec)
    if path.is_file() or (path.suffix.lower() in layouts.LIST_SUFFIXES and not path.exists()):
        folder = path.parent.resolve()  # its clips lie beside it, even if it is a link
        return f"{folder.name}-{path.stem}", folder / path.name
    path = path.resolve()
    if path.name.lower() in TAU:
        return f"{path.name}-folder", path  # never mistaken for a TAU set
    return path.name, path


def load(spec: str, folders: Folders, all_clips: bool = False) -> list[Dataset]:
    """The dataset on disk; if its audio is gone, each state that the cache knows, newest first."""
    name, source = locate(spec, folders.datasets)
    try:
        if (source / tau.UNPACKING).exists():
            raise NoAudio(f"the download of {source} is not finished")
        clips = layouts.dataset_clips(name, source, all_clips)
    except NoAudio as error:
        return from_cache(spec, folders, all_clips, str(error))
    dataset = assembled(name, source, spec, clips, all_clips)
    return [with_audio(dataset, folders.cache, all_clips)]


def assembled(name: str, source: Path, spec: str, clips: list[Clip], all_clips: bool) -> Dataset:
    clips = ordered(data.arranged(name, clips, all_clips))
    checks.check_leaks(layouts.root_of(source), clips)
    official = name in TAU and listing(clips) in tau.OFFICIAL[name]
    typed = Path(spec).as_posix()
    return Dataset(name, source, typed, data.sample_rate(name), clips, {}, False, official)


def with_audio(dataset: Dataset, cache: Path, all_clips: bool) -> Dataset:
    """With its files' checksums and lengths."""
    stamps, root = [], str(dataset.root)
    for clip in dataset.clips:
        try:
            stat = os.stat(os.path.join(root, clip.name))
        except OSError:
            path = dataset.root / clip.name
            raise UserError(f"{path} is listed but missing; restore it or leave it out") from None
        stamps.append((clip.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    stamp = digest(listing(dataset.clips), dataset.rate, stamps)
    where = digest(str(dataset.source), dataset.name, all_clips)
    known = clip_lists(cache, f"clips-*-{where}.json")
    if known and known[0]["stamp"] == stamp:
        return replace(dataset, audio=audio_of(known[0]), has_audio=True)

    audio = checks.survey(dataset.name, dataset.root, dataset.clips)
    dataset = replace(dataset, audio=audio, has_audio=True)
    entry = {
        "name": dataset.name,
        "source": str(dataset.source),
        "typed": dataset.typed,
        "rate": dataset.rate,
        "all_clips": all_clips,
        "written": now(),
        "stamp": stamp,
        "audio_key": dataset.audio_key,
        "clips": dataset.clips,
        "audio": audio,
    }
    try:
        write(cache / f"clips-{dataset.digest}-{where}.json", json.dumps(entry).encode())
    except OSError:
        if os.access(cache, os.W_OK):  # a read-only cache costs only time
            raise
    return dataset


def clip_lists(cache: Path, pattern: str = "clips-*.json") -> list[ClipList]:
    """Newest first."""
    found = []
    for path in sorted(cache.glob(pattern)):
        try:
            found.append(json.loads(path.read_bytes()))
        except ValueError:
            log(f"warning: {path} is damaged; copy it again, or delete it")
    return sorted(found, key=lambda entry: entry.get("written", ""), reverse=True)


def audio_of(entry: ClipList) -> dict[str, Audio]:
    return {name: Audio(*facts) for name, facts in entry["audio"].items()}


def from_cache(spec: str, folders: Folders, all_clips: bool, cause: str) -> list[Dataset]:
    """A TAU set by its name, and any other by the path that it was prepared under."""
    name, source = locate(spec, folders.datasets)
    entries = []
    for entry in clip_lists(folders.cache):
        if entry["all_clips"] == all_clips and entry["rate"] == data.sample_rate(entry["name"]):
            entries.append(entry)
    if name in TAU:
        matches = [entry for entry in entries if entry["name"] == name]
    else:
        matches = [entry for entry in entries if entry["source"] == str(source)]
        matches = matches or [e for e in entries if e.get("typed") == Path(spec).as_posix()]
    if not matches:
        held = {entry["name"] if entry["name"] in TAU else entry["source"] for entry in entries}
        cure = tau.HOW_TO_GET if name in TAU else "--dataset takes device, city, a folder or a list"
        has = f", and {folders.cache} has only {', '.join(sorted(held))}" if held else ""
        raise NoAudio(f"{cause}{has}; {cure}")

    log(f"{source} has no audio, so its clips are taken from the list in {folders.cache}")
    found = []
    for entry in matches:
        clips = [Clip(*clip)._replace(device="", city="", place="") for clip in entry["clips"]]
        dataset = assembled(entry["name"], Path(entry["source"]), spec, clips, all_clips)
        found.append(replace(dataset, audio=audio_of(entry)))
    return found


def irreplaceable(cache: Path) -> set[str]:
    """The keys of audio that is not all there to extract features from again."""
    absent, present = set(), set()
    for entry in clip_lists(cache):
        root = layouts.root_of(Path(entry["source"]))
        if all(os.path.exists(os.path.join(root, name)) for name in entry["audio"]):
            present.add(entry["audio_key"])
        else:
            absent.add(entry["audio_key"])
    return absent - present
