"""The papers' figures of features and losses, for figures.py. They need no trained run."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from demo_data import SAMPLE_RATE, generate_scene, read_wave
lazy import torch
lazy from matplotlib.figure import Figure

import features
from support import audio, tables
from support.published import DISPLAY_NAMES
from support.utils import UserError, log, show_progress
lazy from losses import AUXILIARY, bce_loss

COMPONENTS = ("whole", "S_long", "S_medium", "S_short")


def draw_decomposition(file: str | None = None) -> Figure:
    if file:
        wave = read_wave(Path(file))
        name = Path(file).name
    else:
        rng = np.random.default_rng(0)
        background = np.array([0, 6, -4, 8, -6, 4, 0, -5])
        wave = generate_scene("forest", background, rng)
        name = "a synthetic scene"
    s = features.extract_feature(wave, SAMPLE_RATE, "logmel", 0)[0]
    s_long, s_short = features.sdbd(s, 201)
    harmonic, percussive = features.extract_feature(wave, SAMPLE_RATE, "hpss", 201)
    figure = Figure((12, 5.5))
    axes = figure.subplot_mosaic(".LH;WLH;WSP;.SP")
    panels = [
        (axes["W"], s, f"Log-mel S of {name}"),
        (axes["L"], s_long, "SDBD 201: S_long"),
        (axes["S"], s_short, "SDBD 201: S_short = S - S_long"),
        (axes["H"], harmonic, "HPSS 201: harmonic"),
        (axes["P"], percussive, "HPSS 201: percussive"),
    ]
    centres = features.mel_edges(SAMPLE_RATE)[1:-1]
    hz = [250, 1000, 2000, 4000, 8000, 16000]
    extent = (0, s.shape[1] * features.HOP_SECONDS, 0, len(s))
    for ax, image, title in panels:
        low, high = np.percentile(s, 1), s.max()
        if image is s_short:
            low, high = 0, max(1, s_short.max())
        mappable = ax.imshow(
            image, "magma", aspect="auto", origin="lower", extent=extent, clim=(low, high)
        )
        ax.set(title=title, xlabel="Time (s)", ylabel="Frequency (kHz)")
        ax.set_yticks(np.searchsorted(centres, hz), [f"{f / 1000:g}" for f in hz])
        figure.colorbar(mappable, label="dB above S_long" if image is s_short else "Level (dB)")
    return figure


def draw_losses() -> Figure:
    def apply_loss(name: str, alpha: float, logits: Any, targets: Any) -> Any:
        return AUXILIARY[name](logits, targets, alpha)

    curves: dict[str, Any] = {"cross-entropy": bce_loss}
    for name, alpha in [(name, 1.0) for name in AUXILIARY] + [("rce", 0.5)]:
        label = f"{DISPLAY_NAMES.get(name, name)}, alpha {alpha:g}"
        curves[label] = partial(apply_loss, name, alpha)
    figure = Figure((11, 4.2))
    left, right = figure.subplots(1, 2)
    logits = torch.linspace(-6, 6, 241, requires_grad=True)
    for name, loss in curves.items():
        values = torch.stack([loss(x.view(1, 1), torch.ones(1, 1)) for x in logits])
        left.plot(logits.detach().sigmoid(), values.detach(), label=name)
        right.plot(logits.detach(), torch.autograd.grad(values.sum(), logits)[0])
    left.set(xlabel="Probability of the true class", ylabel="Loss (nats)", title="Losses")
    right.set(xlabel="Logit of the true class (below 0: poorly classified)", title="Gradients")
    right.set(ylabel="d loss / d logit")
    left.legend()
    return figure


def draw_wavelets() -> Figure:
    figure = Figure((10, 5.5))
    axes = figure.subplots(2)
    khz = np.fft.rfftfreq(features.FFT_POINTS, 1000 / SAMPLE_RATE)
    for ax in axes:
        ax.plot(khz, features.wavelet_bank().toarray().T, linewidth=0.8)
        ax.set(xlabel="Frequency (kHz), sampled at 44.1 kHz", ylabel="Gain (ratio)")
    axes[0].set(xlim=(0, khz[-1]), title="The 128 wavelet filters")
    axes[1].set(xlim=(0, 1), title="Below 1 kHz, where they are as narrow as the FFT's bins")
    return figure


def compute_mapping_coefficients(directory: Path, reference: str) -> dict[str, np.ndarray]:
    """Return, per device, the (4, 128) mean dB that map its scalogram and its three components to
    the reference's (report, equation 3). Parallel recordings differ only in a final -DEVICE."""
    paths_by_moment: dict[Path, dict[str, Path]] = {}
    for path in audio.list_audio_files(directory):
        moment, _, device = path.stem.rpartition("-")
        paths_by_moment.setdefault(path.parent / moment, {})[device.lower()] = path

    def compute_means(path: Path) -> np.ndarray:
        components = features.extract_feature(read_wave(path), SAMPLE_RATE, "scalogram_sdbd", 201)
        return np.stack([components.sum(axis=0), *components]).mean(axis=-1)

    differences: dict[str, list[np.ndarray]] = {}
    for paths in show_progress(paths_by_moment.values(), "comparing", len(paths_by_moment), "clip"):
        if reference in paths and len(paths) > 1:
            target = compute_means(paths.pop(reference))
            for device, path in paths.items():
                differences.setdefault(device, []).append(target - compute_means(path))
    if not differences:
        raise UserError(f"{directory} has no parallel files like x-{reference}.wav and x-b.wav")
    return {device: np.mean(differences[device], axis=0) for device in sorted(differences)}


def draw_mapping(directory: str, reference: str) -> Figure:
    """Draw the coefficients. Print them, and log their RMS over the bins."""
    coefficients = compute_mapping_coefficients(Path(directory), reference)
    figure = Figure((11, 6.5))
    axes = figure.subplots(2, 2, sharex=True, sharey=True)
    rows = [["device", "bin", *(f"{name} (dB)" for name in COMPONENTS)]]
    for device, curves in coefficients.items():
        for index, values in enumerate(curves.T):
            rows.append([device, str(index), *(f"{value:.3f}" for value in values)])
        rms = zip(COMPONENTS, np.sqrt(np.mean(curves**2, axis=1)), strict=True)
        log(f"device {device}, RMS in dB: {', '.join(f'{name} {x:.2f}' for name, x in rms)}")
        for ax, name, curve in zip(axes.flat, COMPONENTS, curves, strict=True):
            ax.plot(curve, label=f"{device} to {reference}")
            ax.set_title(name)
    print(tables.format_csv(rows, "\t"), end="")
    figure.suptitle("Spectrum mapping coefficients of the scalogram and its components")
    figure.supxlabel("Scalogram bin (low to high frequency)")
    figure.supylabel("Coefficient (dB)")
    axes[1, 1].legend(title="Device", ncols=2)
    return figure
