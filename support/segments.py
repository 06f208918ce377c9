"""Features on disk -> batches of segments on the device."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from io import FileIO

import numpy as np
import torch
from torch import Tensor

import data
from data import Clip
from support import cache, devices
from support.cache import Feature
from support.common import GB, UserError, counted, log
from support.datasets import Dataset
from support.options import Options
from support.tau import TAU
from systems import Settings

BATCHES_AHEAD = 4  # of the GPU, while streaming; each holds pinned memory
WORKING_BYTES = 4 * GB  # for the paper's network and batch, with their activations and a graph


class Segments:
    """The segments that one run uses. A row is the number of one of its training segments."""

    def __init__(
        self, feature: Feature, files: list[FileIO], settings: Settings, device: torch.device
    ):
        self.feature, self.files, self.device = feature, files, device
        for file in files:
            weakref.finalize(self, file.close)
        self.shards = feature.shards(feature.stem)
        self.first_segments = np.array([feature.starts[s.clips.start] for s in self.shards])
        self.numbers = {name: n for n, name in enumerate(feature.dataset.stored_order)}
        self.dataset = dataset = feature.dataset.for_run(settings.validate, settings.all_clips)
        self.components = data.kept_components(feature.segment_shape[0], settings)
        self.inputs, self.classes = len(self.components), len(dataset.classes)
        self.shape = (self.inputs, *feature.segment_shape[1:])

        train = dataset.side("train")
        self.train_segments, counts = self.segments_of(train)
        self.rows = len(self.train_segments)
        self.labels = dataset.labels("train").repeat(counts)  # (rows,)
        self.domain_names = dataset.domains
        domains = np.searchsorted(self.domain_names, data.domains(train, dataset.shift))
        self.domains = domains.repeat(counts)  # (rows,) indices into domain_names
        clips = [self.numbers[clip.name] for clip in train]
        self.frames = feature.frames[clips]  # (training clips,)
        self.statistics = self.read_statistics()[clips][:, :, self.components]

        self.test_segments, counts = self.segments_of(dataset.side("test"))
        self.test_labels = dataset.labels("test")
        ends = counts.cumsum()
        self.test_clips = list(map(slice, ends - counts, ends, strict=True))  # into read_test's
        self.resident = self.all_on_device() if self.fits_on_device(settings) else None

    def segments_of(self, clips: list[Clip]) -> tuple[np.ndarray, np.ndarray]:
        """Where the clips' segments are in the cache, and how many each clip has."""
        starts, counts = self.feature.starts, []
        segments: list[int] = []
        for clip in clips:
            number = self.numbers[clip.name]
            segments += range(starts[number], starts[number + 1])
            counts.append(starts[number + 1] - starts[number])
        return np.array(segments, np.int64), np.array(counts, np.int64)

    def read_statistics(self) -> np.ndarray:
        """(clips, 3, components, bands)"""
        parts = []
        for file, shard in zip(self.files, self.shards, strict=True):
            file.seek(shard.size - len(shard.clips) * self.feature.statistics_bytes)
            parts.append(np.frombuffer(file.readall(), np.float32))
        return np.concatenate(parts).reshape(-1, *self.feature.statistics_shape)

    def read_into(self, out: np.ndarray, segments: np.ndarray) -> None:
        shards = np.searchsorted(self.first_segments, segments, side="right") - 1
        offsets = (segments - self.first_segments[shards]) * self.feature.segment_bytes
        whole = self.components == list(range(self.feature.segment_shape[0]))
        for shard, offset, segment in zip(shards.tolist(), offsets.tolist(), out, strict=True):
            file = self.files[shard]
            parts = [(0, segment)] if whole else zip(self.components, segment, strict=True)
            for component, part in parts:
                file.seek(offset + component * part.nbytes)
                if file.readinto(part.data) != part.nbytes:
                    raise UserError(f"{file.name!s} was cut short; run the command again")

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        on_gpu = self.device.type == "cuda"
        copies: deque[torch.cuda.Event] = deque()
        for segments in batches:
            x = torch.empty((len(segments), *self.shape), dtype=torch.float16, pin_memory=on_gpu)
            self.read_into(x.numpy(), segments)
            x = x.to(self.device, non_blocking=True)  # the next read overlaps the GPU's work
            if on_gpu:
                copies.append(torch.cuda.current_stream().record_event())
                if len(copies) > BATCHES_AHEAD:
                    copies.popleft().synchronize()
            yield x

    def read(self, rows: np.ndarray) -> Iterator[Tensor]:
        """(steps, batch) rows -> for each step, (batch, inputs, 128, 128) float16."""
        if self.resident is None:
            yield from self.stream(self.train_segments[rows])
        else:
            for batch in torch.tensor(rows, device=self.device):
                yield self.resident.index_select(0, batch)

    def read_test(self, size: int) -> Iterator[Tensor]:
        batches = chunks(self.test_segments, size)
        return self.stream(counted(batches, "scoring", len(batches), "step"))

    def fits_on_device(self, settings: Settings) -> bool:
        if self.device.type != "cuda":
            return False  # the system's file cache does this job
        torch.cuda.empty_cache()  # of an earlier run
        working = WORKING_BYTES * max(1, settings.batch_size / 100) * max(1, settings.width)
        fits = 2 * self.rows * np.prod(self.shape) + working < torch.cuda.mem_get_info()[0]
        if not fits:
            log("The features do not fit on the GPU beside the network, so they stream from disk.")
        return bool(fits)

    def all_on_device(self) -> Tensor:
        resident = torch.empty((self.rows, *self.shape), dtype=torch.float16, device=self.device)
        batches = self.stream(chunks(self.train_segments, 256))
        for part, x in zip(resident.split(256), batches, strict=True):
            part.copy_(x)
        return resident


def chunks(values: np.ndarray, size: int) -> list[np.ndarray]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def opened(dataset: Dataset, settings: Settings, how: Options) -> Segments:
    """Chooses the device, and extracts the feature unless the cache has it."""
    used = dataset.for_run(settings.validate, settings.all_clips)
    device = devices.for_training(how.device, full_size=dataset.name in TAU and settings.width >= 1)
    train, scored, held_back = len(used.side("train")), len(used.side("test")), dataset.side("val")
    side = "validation" if settings.validate else "test"
    line = f"{train} training clips, {scored} {side} clips, {len(used.classes)} classes"
    if held_back and not settings.validate:
        line += f"; {len(held_back)} val clips are kept for --validate"
    log(line)
    feature = Feature(dataset, settings, how.folders.cache)
    return Segments(feature, cache.opened(feature, how.cache_gb, how.keep), settings, device)
