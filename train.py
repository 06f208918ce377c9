"""Train one system and print its accuracy.

python train.py --system 34
python train.py --system 34 --dataset datasets/synthetic-demo --width 0.08 --epochs 12 --lr 1e-3
"""

from __future__ import annotations  # evaluating Batch's annotations would import torch

import math
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor

from support import snapshots

snapshots.start_recording()  # here, to include the files that the other imports read

import data
from support import cache, cli, datasets, published, runs
from support.cli import Options
from support.records import Run
from support.utils import log, run_script, show_progress
from systems import SYSTEMS, Settings
lazy import evaluate
lazy import models
lazy from losses import AUXILIARY, bce_loss
lazy from support import compiler, devices, download
lazy from support.checkpoints import resume_epochs
lazy from support.segments import Segments, open_segments

HALVE_LR_EVERY = 4  # epochs
WARM_UP_STEPS = 20  # of the cosine schedule
PEAK_LR_FACTOR = 3  # of the cosine schedule
MIXSTYLE_PROBABILITY = 0.8  # per batch
MIXSTYLE_BETA = 0.4
SHORT_RUN_STEPS = 200  # in a shorter run, BN's running statistics lag behind the weights
BATCH_NORM_BATCHES = 20  # for recomputing them


class Batch(NamedTuple):
    segments: Tensor  # (batch, inputs, 128, 128) in dB; the others are (batch,)
    labels: Tensor
    mixup_partner: Tensor
    mixup_weight: Tensor
    style_partner: Tensor
    style_weight: Tensor
    domains: Tensor  # each segment's device, city or domain, an index into segments.domain_names


def mixup(x: Tensor, partner: Tensor, weight: Tensor) -> Tensor:
    """Apply equation 2, to segments or to labels."""
    while weight.ndim < x.ndim:
        weight = weight[..., None]  # one weight per example
    return weight * x + (1 - weight) * x[partner]


def freq_mixstyle(x: Tensor, partner: Tensor, weight: Tensor) -> Tensor:
    """Mix each bin's mean and deviation over time with a partner's (Schmid et al., 2022)."""
    mean, std = x.mean(dim=-1, keepdim=True), x.std(dim=-1, keepdim=True) + 1e-6
    return (x - mean) / std * mixup(std, partner, weight) + mixup(mean, partner, weight)


def batch_losses(model: models.Network, settings: Settings, batch: Batch) -> dict[str, Tensor]:
    """Return the losses by name. Their sum is minimised, and each is logged."""
    x = model.normalise(batch.segments)
    y = F.one_hot(batch.labels, model.classes).float()
    if settings.mixstyle:
        x = freq_mixstyle(x, batch.style_partner, batch.style_weight)
    x = mixup(x, batch.mixup_partner, batch.mixup_weight)
    y = mixup(y, batch.mixup_partner, batch.mixup_weight)

    logits, aux_logits = model(x)
    losses = {"loss": bce_loss(logits, y), "aux_loss": y.new_zeros(())}
    if settings.aux_loss != "none":  # robust feature learning, section VII
        losses["aux_loss"] = AUXILIARY[settings.aux_loss](aux_logits.float(), y, settings.alpha)
    return losses


def count_epoch_steps(segments: Segments, settings: Settings) -> int:
    return max(1, segments.row_count // settings.batch_size)  # without an incomplete last batch


def epoch_batches(segments: Segments, settings: Settings, epoch: int) -> Iterator[Batch]:
    """Yield shuffled batches. They depend only on the seed and epoch, so runs resume exactly."""
    rng = np.random.default_rng([settings.seed, epoch])
    steps = count_epoch_steps(segments, settings)
    size = min(settings.batch_size, segments.row_count)
    rows = rng.permutation(segments.row_count)[: steps * size].reshape(steps, size)
    shuffles = rng.random((steps, 2, size)).argsort()  # sorting random numbers shuffles 0..size-1
    mixup_partner, style_partner = shuffles.swapaxes(0, 1)
    is_styled = rng.random((steps, 1)) < MIXSTYLE_PROBABILITY
    style_weight = rng.beta(MIXSTYLE_BETA, MIXSTYLE_BETA, (steps, size))
    style_weight = np.where(is_styled, style_weight, 1)  # a weight of 1 changes nothing
    mixup_weight = rng.random((steps, size))  # the lambda of equation 2
    torch.manual_seed(rng.integers(2**32))  # for any dropout or augmentation that you add

    to_device = partial(torch.tensor, device=segments.device)  # one copy an epoch, not one a step
    for values in zip(
        segments.read(rows),
        to_device(segments.labels[rows]),
        to_device(mixup_partner),
        to_device(mixup_weight).float(),
        to_device(style_partner),
        to_device(style_weight).float(),
        to_device(segments.domains[rows]),
        strict=True,
    ):
        yield Batch(*values)


def get_lr_factor(settings: Settings, steps_per_epoch: int, step: int) -> float:
    """Return the multiplier of the learning rate at this step of the run."""
    if settings.cosine:  # system X3
        total = settings.epochs * steps_per_epoch
        warm_up = min(WARM_UP_STEPS, total // 2)
        if step < warm_up:
            return PEAK_LR_FACTOR * (step + 1) / warm_up
        return PEAK_LR_FACTOR * (1 + math.cos(math.pi * (step - warm_up) / (total - warm_up))) / 2
    epoch = step // steps_per_epoch
    return 0.5 ** (epoch // HALVE_LR_EVERY)  # section V-B


def fit(
    settings: Settings, segments: Segments, run: Run | None = None, options: Options = Options()
) -> models.Network:
    """Train a network (section V-B). With a `run`, resume from and write its checkpoint."""
    steps = count_epoch_steps(segments, settings)
    run_steps = settings.epochs * steps
    hardware = devices.select_hardware(segments.device, settings.precision, options.eager)
    torch.manual_seed(settings.seed)
    domain_count = len(segments.domain_names)
    model = models.build(settings, segments.inputs, segments.class_count, domain_count)
    mean, scale = data.compute_normalisation(segments.statistics, segments.frame_counts, settings)
    model.mean, model.scale = torch.tensor(mean).float(), torch.tensor(scale).float()
    log(f"{describe_cost(model)}; training in {hardware.precision}")
    model.to(hardware.device)

    lr = float(np.float32(settings.lr))  # rounded to the precision of the weights
    optimizer = torch.optim.Adam(
        model.parameters(), lr, weight_decay=settings.weight_decay, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, partial(get_lr_factor, settings, steps)
    )
    scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
    history = run.record["history"] if run else []

    compute_losses = batch_losses
    compute_losses = compiler.compile_step(compute_losses, model, hardware, run_steps)  # optional
    # A checkpoint holds every variable that exists at this line, and restores it here.
    for epoch in resume_epochs(run, settings.epochs, options.save_every, hardware.device):
        model.train()
        start_time = time.monotonic()
        figures = {"lr": optimizer.param_groups[0]["lr"]}
        loss_sums: dict[str, Tensor] = {}  # on the device, so that no step synchronises
        batches = epoch_batches(segments, settings, epoch)
        for batch in show_progress(batches, "training", run_steps, "step", epoch * steps):
            optimizer.zero_grad()
            with hardware.autocast():
                losses = compute_losses(model, settings, batch)
            total_loss = torch.stack(list(losses.values())).sum()
            scaler.scale(total_loss).backward()  # the scale is 1, except in fp16
            scaler.step(optimizer)  # optimizer.step(), but skipped if fp16 overflowed
            scaler.update()
            scheduler.step()
            for name, loss in losses.items():
                loss_sums[name] = loss_sums.get(name, 0) + loss.detach()

        figures |= {name: (total / steps).item() for name, total in loss_sums.items()}
        if settings.validate:  # the "test" clips are then the validation clips
            figures["accuracy"] = compute_validation_accuracy(model, settings, segments)
        figures["seconds"] = time.monotonic() - start_time
        runs.log_epoch(history, model, figures, str(hardware))

    if len(history) * steps < SHORT_RUN_STEPS:
        layer_count = recompute_batch_norm(model, settings, segments)
        log(f"under {SHORT_RUN_STEPS} steps: recomputed the statistics of {layer_count} BN layers")
    return model


def describe_cost(model: models.Network) -> str:
    parameters = models.count_parameters(model)
    multiply_adds = models.count_multiply_adds(model)
    return f"{parameters:,} parameters, {multiply_adds:,} multiply-adds a segment"


def compute_validation_accuracy(
    model: models.Network, settings: Settings, segments: Segments
) -> float:
    if settings.epochs * count_epoch_steps(segments, settings) < SHORT_RUN_STEPS:
        recompute_batch_norm(model, settings, segments)
    scores = score_test_clips(model, settings, segments)
    return 100 * np.mean(scores.argmax(axis=1) == segments.test_labels)


def recompute_batch_norm(model: models.Network, settings: Settings, segments: Segments) -> int:
    """Replace BN's running statistics with plain means over training batches, except in layers
    that are frozen in eval mode. Return the number of layers."""
    if not model.training:  # after a model.eval(), only the parameters tell what is frozen
        for layer in model.modules():
            layer.training = all(p.requires_grad for p in layer.parameters(recurse=False))
    momenta = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.training:
            momenta[layer] = layer.momentum
            layer.reset_running_stats()
            layer.momentum = None
    epochs = math.ceil(BATCH_NORM_BATCHES / count_epoch_steps(segments, settings))
    for epoch in range(epochs):
        for batch in islice(epoch_batches(segments, settings, epoch), BATCH_NORM_BATCHES):
            with torch.no_grad():
                batch_losses(model, settings, batch)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    return len(momenta)


def score_test_clips(model: models.Network, settings: Settings, segments: Segments) -> np.ndarray:
    """Return (test clips, classes) scores. `evaluate.py --test` and predict.py do not pass through
    this function, so an edit that they should see too belongs in models.Network.scores."""
    batches = segments.read_test(settings.batch_size)
    segment_scores = (row for x in batches for row in model.scores(x).cpu().numpy())
    scores = np.zeros((len(segments.test_labels), model.classes), np.float32)
    for index, clip_segments in enumerate(segments.test_clip_segments):
        rows = list(islice(segment_scores, len(clip_segments)))
        scores[index] = models.compute_clip_score(np.array(rows))
    return scores


def load_segments(
    dataset: str | Path, settings: Settings, options: Options = Options()
) -> Segments:
    """Return the segments of `dataset`, a value of --dataset, extracting them if necessary."""
    return open_segments(datasets.load_dataset(str(dataset), settings, options), settings, options)


def prepare_features(requests: list[tuple[str, Settings]], options: Options) -> None:
    """Implement --prepare: download and extract for each pair of --dataset value and settings."""
    entries = []
    for argument in dict.fromkeys(argument for argument, _ in requests):
        settings_list = [settings for other, settings in requests if other == argument]
        dataset = download.fetch_dataset(argument, settings_list, options)
        entries += [
            cache.CacheEntry(dataset, settings, options.cache) for settings in settings_list
        ]
    cache.prepare_entries(entries, options)


def train(
    system: str, settings: Settings, dataset_argument: str, options: Options, reuse: bool = False
) -> Run:
    """Resume the unfinished run with the same settings, data and code, or train a new one. With
    `reuse` or --keep, a finished one is returned instead."""
    dataset = datasets.load_dataset(dataset_argument, settings, options)
    requested = runs.build_run(system, settings, dataset, options.runs)
    run = runs.select_run(requested, options, should_reuse=reuse or options.keep)
    if run.is_finished:
        log(f"{run.directory} is finished")
        return run
    segments = open_segments(dataset, settings, options)
    with runs.start_run(run):
        model = fit(settings, segments, run, options)
        runs.save_result(run, model, score_test_clips(model, settings, segments), dataset)
    return run


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--system", metavar="ID", help="a row of systems.py")
    add("--list", action="store_true", help="print the systems")
    parser.add_argument("--no-table", action="store_true", help="log one line in its place")
    parser.add_prepare_options()
    parser.add_training_options()
    args = parser.parse_args(argv)
    if args.list:
        for system in SYSTEMS:
            print(f"{system:>3}  {published.describe_system(system)}")
        return

    snapshots.import_method_files()  # so that you can go on editing them
    system = cli.parse_system(args.system)
    options = cli.get_options(args)
    settings = cli.build_settings(system, cli.get_overrides(args))
    arguments = [args.dataset] if args.dataset else datasets.list_default_datasets(system, options)
    if args.prepare:
        return prepare_features([(argument, settings) for argument in arguments], options)
    last = arguments[-1]
    finished_runs = []
    for argument in arguments:
        # If the second TAU set's run was interrupted, this command has finished the first.
        reuse = argument != last and runs.can_resume(system, settings, last, options)
        finished_runs.append(train(system, settings, argument, options, reuse))
    evaluate.print_runs(finished_runs, as_table=not args.no_table)


if __name__ == "__main__":
    run_script(main)
