"""Train one system and print its accuracy.

python train.py --system 34
python train.py --system 34 --dataset datasets/synthetic-demo --width 0.08 --epochs 12 --lr 1e-3
"""

from __future__ import annotations  # or Batch's would load torch, even for --help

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
lazy from torch.utils.flop_counter import FlopCounterMode

import data
from support import limits, options, prepare, published, reuse, saved, source
from support.common import counted, log, run_script
from support.datasets import Dataset
from support.options import Mirror, Options
from support.runs import Run
from systems import SYSTEMS, Settings
lazy import evaluate
lazy import models
lazy from losses import AUXILIARY, bce_loss
lazy from support import checkpoints, compiler, devices
lazy from support.segments import Segments, opened

HALVE_LR_EVERY = 4  # epochs
WARM_UP_STEPS = 20  # of the cosine schedule
PEAK_LR_FACTOR = 3  # likewise
MIXSTYLE_SHARE = 0.8  # of the batches
MIXSTYLE_BETA = 0.4
SHORT_RUN_STEPS = 200  # in fewer, BN's running statistics lag behind the weights
SETTLING_BATCHES = 20


class Batch(NamedTuple):
    segments: Tensor  # (batch, inputs, 128, 128) in dB; the others are (batch,)
    labels: Tensor
    mixup_partner: Tensor
    mixup_weight: Tensor
    style_partner: Tensor
    style_weight: Tensor
    domains: Tensor  # each segment's device, city or domain, as numbered in segments.domain_names


def mixup(x: Tensor, partner: Tensor, weight: Tensor) -> Tensor:
    """Equation 2, for segments and for labels."""
    while weight.ndim < x.ndim:
        weight = weight[..., None]  # one weight per example
    return weight * x + (1 - weight) * x[partner]


def freq_mixstyle(x: Tensor, partner: Tensor, weight: Tensor) -> Tensor:
    """Schmid et al. (2022): mixes each bin's mean and deviation over time with a partner's."""
    mean, std = x.mean(dim=-1, keepdim=True), x.std(dim=-1, keepdim=True) + 1e-6
    return (x - mean) / std * mixup(std, partner, weight) + mixup(mean, partner, weight)


def batch_losses(model: models.Network, settings: Settings, batch: Batch) -> dict[str, Tensor]:
    """The losses by name. Their sum is minimised, and each is logged."""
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


def epoch_steps(segments: Segments, settings: Settings) -> int:
    return max(1, segments.rows // settings.batch_size)  # an incomplete last batch is left out


def epoch_batches(segments: Segments, settings: Settings, epoch: int) -> Iterator[Batch]:
    """Shuffled batches. They depend on the seed and the epoch alone, so a run resumes exactly."""
    rng = np.random.default_rng([settings.seed, epoch])
    steps, size = epoch_steps(segments, settings), min(settings.batch_size, segments.rows)
    rows = rng.permutation(segments.rows)[: steps * size].reshape(steps, size)
    shuffles = rng.random((steps, 2, size)).argsort()  # sorting random numbers shuffles 0..size-1
    mixup_partner, style_partner = shuffles.swapaxes(0, 1)
    is_styled = rng.random((steps, 1)) < MIXSTYLE_SHARE
    style_weight = rng.beta(MIXSTYLE_BETA, MIXSTYLE_BETA, (steps, size))
    style_weight = np.where(is_styled, style_weight, 1)  # a weight of 1 changes nothing
    mixup_weight = rng.random((steps, size))  # the lambda of equation 2
    torch.manual_seed(rng.integers(2**32))  # for any dropout or augmentation that you add

    on_device = partial(torch.tensor, device=segments.device)  # one copy an epoch, not one a step
    for values in zip(
        segments.read(rows),
        on_device(segments.labels[rows]),
        on_device(mixup_partner),
        on_device(mixup_weight).float(),
        on_device(style_partner),
        on_device(style_weight).float(),
        on_device(segments.domains[rows]),
        strict=True,
    ):
        yield Batch(*values)


def lr_factor(settings: Settings, steps_per_epoch: int, step: int) -> float:
    """What multiplies the learning rate at this step of the run."""
    if settings.cosine:  # system X3
        total = settings.epochs * steps_per_epoch
        warm_up = min(WARM_UP_STEPS, total // 2)
        if step < warm_up:
            return PEAK_LR_FACTOR * (step + 1) / warm_up
        return PEAK_LR_FACTOR * (1 + math.cos(math.pi * (step - warm_up) / (total - warm_up))) / 2
    epoch = step // steps_per_epoch
    return 0.5 ** (epoch // HALVE_LR_EVERY)  # section V-B


def fit(
    settings: Settings, segments: Segments, run: Run | None = None, how: Options = Options()
) -> models.Network:
    """Section V-B. With a run, it resumes from that run's checkpoint and writes new ones."""
    steps = epoch_steps(segments, settings)
    run_steps = settings.epochs * steps
    hardware = devices.hardware_for(segments.device, settings.precision, how.eager)
    torch.manual_seed(settings.seed)
    model = models.build(settings, segments.inputs, segments.classes, len(segments.domain_names))
    mean, scale = data.normalisation(segments.statistics, segments.frames, settings)
    model.mean, model.scale = torch.tensor(mean).float(), torch.tensor(scale).float()
    log(f"{cost_of(model, segments)}; training in {hardware.precision}")
    model.to(hardware.device)

    lr = float(np.float32(settings.lr))  # rounded like the weights; it moves only the last bits
    optimizer = torch.optim.Adam(
        model.parameters(), lr, weight_decay=settings.weight_decay, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(lr_factor, settings, steps))
    scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
    # A checkpoint holds each variable here that has a state_dict(), so make yours above this line.
    history = checkpoints.resume(run, locals(), steps) if run else []

    losses_of = batch_losses
    losses_of = compiler.compiled(losses_of, model, hardware, run_steps)  # speed only; deletable
    for epoch in range(len(history), settings.epochs):
        model.train()
        began, figures = time.monotonic(), {"lr": optimizer.param_groups[0]["lr"]}
        sums: dict[str, Tensor] = {}  # kept on the device, so that no step waits for it
        batches = epoch_batches(segments, settings, epoch)
        for batch in counted(batches, "training", run_steps, "step", done=epoch * steps):
            optimizer.zero_grad()
            with hardware.autocast():
                losses = losses_of(model, settings, batch)
            total_loss = torch.stack(list(losses.values())).sum()
            scaler.scale(total_loss).backward()  # the scale is 1, except in fp16
            scaler.step(optimizer)  # optimizer.step(), but skipped if fp16 overflowed
            scaler.update()
            scheduler.step()
            for name, loss in losses.items():
                sums[name] = sums.get(name, 0) + loss.detach()

        figures |= {name: (total / steps).item() for name, total in sums.items()}
        figures |= validation(model, settings, segments) | {"seconds": time.monotonic() - began}
        checkpoints.log_epoch(history, model, figures, str(hardware))
        if run:
            checkpoints.save_if_due(run, locals(), how.save_every)

    if len(history) * steps < SHORT_RUN_STEPS:
        settle_batch_norm(model, settings, segments)
    return model


def cost_of(model: models.Network, segments: Segments) -> str:
    """Without the auxiliary classifier, which only training uses."""
    sizes = [p.numel() for name, p in model.named_parameters() if not name.startswith("auxiliary.")]
    with FlopCounterMode(display=False) as counter:
        model.scores(torch.zeros(1, *segments.shape))
    return f"{sum(sizes):,} parameters, {counter.get_total_flops() // 2:,} multiply-adds a segment"


def validation(model: models.Network, settings: Settings, segments: Segments) -> dict[str, float]:
    """Under --validate, the "test" clips are the validation clips. No other run may look."""
    if not settings.validate:
        return {}
    if settings.epochs * epoch_steps(segments, settings) < SHORT_RUN_STEPS:
        settle_batch_norm(model, settings, segments)
    scores = score_test_clips(model, settings, segments)
    return {"accuracy": 100 * np.mean(scores.argmax(axis=1) == segments.test_labels)}


def settle_batch_norm(model: models.Network, settings: Settings, segments: Segments) -> None:
    """Takes BN's statistics again, as plain means over training batches with these weights."""
    momenta = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            momenta[layer] = layer.momentum
            layer.reset_running_stats()
            layer.momentum = None
    model.train()
    epochs = math.ceil(SETTLING_BATCHES / epoch_steps(segments, settings))
    for epoch in range(epochs):
        for batch in islice(epoch_batches(segments, settings, epoch), SETTLING_BATCHES):
            with torch.no_grad():
                batch_losses(model, settings, batch)
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def score_test_clips(model: models.Network, settings: Settings, segments: Segments) -> np.ndarray:
    """(test clips, classes) scores."""
    segment_scores: list[np.ndarray] = []
    for x in segments.read_test(settings.batch_size):
        segment_scores.extend(model.scores(x).cpu().numpy())
    scores = np.zeros((len(segments.test_clips), model.classes), np.float32)
    for clip, rows in enumerate(segments.test_clips):
        scores[clip] = models.clip_score(np.array(segment_scores[rows]))
    return scores


def load_segments(
    dataset: str | Path | Dataset, settings: Settings, how: Options = Options()
) -> Segments:
    """From the cache, or extracted. `dataset` is what --dataset takes."""
    if not isinstance(dataset, Dataset):
        dataset = prepare.dataset_for(str(dataset), settings, how.folders)
    return opened(dataset, settings, how)


def train(system: str, settings: Settings, spec: str, how: Options) -> Run:
    """Reuses or resumes the run that has the same settings, data and code, or trains a new one."""
    dataset = prepare.dataset_if_any(spec, settings, how.folders)
    run = reuse.new_run(system, settings, spec, dataset, how.folders.runs)
    run = reuse.find(run, how.keep, how.overwrite)
    reuse.announce(run)
    if not run.is_finished:
        segments = load_segments(dataset or spec, settings, how)
        with reuse.training(run):
            model = fit(settings, segments, run, how)
            scores = score_test_clips(model, settings, segments)
            saved.write_result(run, model, scores, segments.dataset)
    return run


def main(argv: list[str] | None = None) -> None:
    parser = options.Parser(__doc__)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--system", metavar="ID", help="a row of systems.py")
    add("--list", action="store_true", help="print the systems")
    parser.add_argument("--no-table", action="store_true", help="leave that to evaluate.py")
    parser.add_prepare()
    parser.add_training()
    args = parser.parse_args(argv)
    if args.list:
        for system in SYSTEMS:
            print(f"{system:>3}  {published.name_of(system)}")
        return

    source.running()  # reads the code now, so that you can go on editing
    system, how = options.system_id(args.system, list(SYSTEMS)), options.options_of(args)
    settings = limits.settings_for(system, options.given_settings(args))
    specs = [args.dataset] if args.dataset else prepare.default_specs(system, how.folders)
    if args.prepare:
        wanted = {spec: [settings] for spec in specs}
        return prepare.extract_all(wanted, how, Mirror(args.base_url, args.archives))
    finished = [train(system, settings, spec, how) for spec in specs]
    if not args.no_table:
        evaluate.print_runs(finished)


if __name__ == "__main__":
    run_script(main)
