"""Cached shards -> batches of segments on the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

import data
from support import cache, devices
from support.cli import Options
from support.datasets import Dataset
from support.utils import GB, log, show_progress
from systems import Settings

GPU_RESERVED_BYTES = 4 * GB  # for the network and its activations, at width 1 and batch size 100
UPLOAD_ROW_COUNT = 256  # segments per copy to the GPU


class Segments:
    """The segments of one run. A row is an index into its training segments."""

    def __init__(
        self, entry: cache.CacheEntry, dataset: Dataset, settings: Settings, device: torch.device
    ):
        """`dataset` has only the run's clips, as Dataset.select_clips returns them."""
        self.device = device
        self.components = data.select_components(entry.segment_shape[0], settings)
        self.inputs, self.classes = len(self.components), len(dataset.classes)
        self.shape = (self.inputs, *entry.segment_shape[1:])

        clip_segments = []  # one memory-mapped (segments, components, bands, frames) per clip
        statistics = []
        for index, clips in enumerate(entry.shard_clips):
            shard_segments, shard_statistics = entry.map_shard(index)
            clip_segments += np.split(shard_segments, entry.segment_counts[clips].cumsum()[:-1])
            statistics.append(shard_statistics)
        cache_indices = {name: index for index, name in enumerate(dataset.cache_order)}
        train = [cache_indices[clip.name] for clip in dataset.get_split("train")]
        test = [cache_indices[clip.name] for clip in dataset.get_split("test")]

        self.frame_counts = entry.frame_counts[train]  # (training clips,)
        self.statistics = np.concatenate(statistics)[train][:, :, self.components]
        self.train_segments = [segment for index in train for segment in clip_segments[index]]
        self.row_count = len(self.train_segments)
        self.labels = dataset.get_labels("train").repeat(entry.segment_counts[train])  # (rows,)
        names, domains = np.unique(dataset.get_domains("train"), return_inverse=True)
        self.domain_names = names.tolist()
        self.domains = domains.repeat(entry.segment_counts[train])  # (rows,) into domain_names

        self.test_clip_segments = [clip_segments[index] for index in test]
        self.test_labels = dataset.get_labels("test")  # (test clips,)
        self.test_domains = np.array(dataset.get_domains("test"), str)  # (test clips,) names
        self.gpu_copy = self.upload_training_segments() if self.fits_on_gpu(settings) else None

    def load_batch(self, segments: Sequence[np.ndarray]) -> Tensor:
        """Copy the segments to the device. On a GPU the copy overlaps the previous step."""
        is_gpu = self.device.type == "cuda"
        batch = torch.empty((len(segments), *self.shape), dtype=torch.float16, pin_memory=is_gpu)
        for output, segment in zip(batch.numpy(), segments, strict=True):
            output[:] = segment[self.components]
        return batch.to(self.device, non_blocking=True)

    def read(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield a (batch, inputs, 128, 128) float16 tensor per step of (steps, batch) rows."""
        if self.gpu_copy is None:
            for batch_rows in rows:
                yield self.load_batch([self.train_segments[row] for row in batch_rows])
        else:
            for batch_rows in torch.tensor(rows, device=self.device):
                yield self.gpu_copy.index_select(0, batch_rows)

    def read_test(self, batch_size: int, clips: Iterable[int] | None = None) -> Iterator[Tensor]:
        """Yield batches of the segments of the test clips with these indices, or of all."""
        clips = range(len(self.test_labels)) if clips is None else clips
        segments = [segment for index in clips for segment in self.test_clip_segments[index]]
        batches = list(batched(segments, batch_size, strict=False))
        return map(self.load_batch, show_progress(batches, "scoring", len(batches), "step"))

    def fits_on_gpu(self, settings: Settings) -> bool:
        if self.device.type != "cuda":
            return False
        torch.cuda.empty_cache()  # of an earlier run in this process
        reserved = GPU_RESERVED_BYTES * max(1, settings.batch_size / 100) * max(1, settings.width)
        if 2 * self.row_count * math.prod(self.shape) + reserved < torch.cuda.mem_get_info()[0]:
            return True
        log("The features do not fit on the GPU beside the network, so they stream from disk.")
        return False

    def upload_training_segments(self) -> Tensor:
        copy = torch.empty((self.row_count, *self.shape), dtype=torch.float16, device=self.device)
        for start in range(0, self.row_count, UPLOAD_ROW_COUNT):
            rows = slice(start, start + UPLOAD_ROW_COUNT)
            copy[rows] = self.load_batch(self.train_segments[rows])
        return copy


def open_segments(dataset: Dataset, settings: Settings, options: Options) -> Segments:
    """Select the device, and extract the feature unless the cache has it."""
    subset = dataset.select_clips(settings)
    is_full_size = devices.is_full_size(dataset.name, settings)
    device = devices.select_training_device(options.device, is_full_size)
    train_count, test_count = len(subset.get_split("train")), len(subset.get_split("test"))
    message = (
        f"{train_count} training clips, {test_count}"
        f" {'validation' if settings.validate else 'test'} clips, {len(subset.classes)} classes"
    )
    if dataset.get_split("val") and not settings.validate:
        message += f"; {len(dataset.get_split('val'))} val clips are kept for --validate"
    log(message)
    entry = cache.CacheEntry(dataset, settings, options.cache)
    cache.prepare_entry(entry, options)
    return Segments(entry, subset, settings, device)
