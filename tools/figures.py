"""Draw the papers' figures, and those of your runs, as PNG files.

python tools/figures.py decomposition [AUDIO]   S_long and S_short beside the HPSS parts
python tools/figures.py losses                  the paper's figures 5 and 6
python tools/figures.py wavelets                the report's figure 1
python tools/figures.py mapping DIRECTORY       the report's figures 2 and 3, also as numbers
python tools/figures.py curves RUN [RUN ...]    a RUN is a system's ID or a run directory
python tools/figures.py confusion RUN [RUN ...] of one run, or of an ensemble
python tools/figures.py robustness              seen against unseen accuracy, all systems
"""

import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from demo_data import SAMPLE_RATE, generate_scene, read_wave
lazy import torch
lazy from matplotlib import rcParams
lazy from matplotlib.figure import Figure

import evaluate
import features
from support import audio, cli, results, tables
from support.published import DISPLAY_NAMES
from support.results import Result
from support.utils import UserError, log, run_script, show_progress
from systems import SYSTEMS
lazy from losses import AUXILIARY, bce_loss

COMPONENTS = ("whole", "S_long", "S_medium", "S_short")
INPUT_COUNTS = {
    "decomposition": range(2),
    "losses": range(1),
    "wavelets": range(1),
    "mapping": range(1, 2),
    "curves": range(1, 101),
    "confusion": range(1, 101),
    "robustness": range(101),
}


def create_figure(width: float, height: float) -> Figure:
    rcParams["text.parse_math"] = False  # a class may be named $x$
    return Figure((width, height), layout="constrained")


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
    figure = create_figure(12, 5.5)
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
    figure = create_figure(11, 4.2)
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
    figure = create_figure(10, 5.5)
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
    figure = create_figure(11, 6.5)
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


def draw_curves(selected: list[Result]) -> Figure:
    """Draw one panel for each metric in the runs' histories, including a loss of your own."""
    curves: dict[str, dict[int, list[float]]] = {}
    for index, result in enumerate(selected):
        history = result.runs[0].record["history"]
        for name in history[-1]:
            values = [entry.get(name, np.nan) for entry in history]
            if name not in ("epoch", "lr", "seconds", "hardware") and any(values):
                curves.setdefault(name, {})[index] = values
    figure = create_figure(3 + 4 * len(curves), 4.6)
    for ax, name in zip(figure.subplots(1, len(curves), squeeze=False).flat, curves, strict=True):
        for index, values in curves[name].items():
            result = selected[index]
            label = f"{result.dataset['name']}: {result.directory.name}{result.stale_mark}"
            ax.plot(range(1, len(values) + 1), values, ".-", color=f"C{index}", label=label)
        ax.set(xlabel="Epoch", title=name)
        ax.locator_params("x", integer=True)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", fontsize="small")
    return figure


def draw_confusion(selected: list[Result]) -> Figure:
    result = evaluate.build_ensemble(selected)
    counts = evaluate.compute_breakdown(result).confusion
    classes = result.dataset["classes"]
    percent = 100 * counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    height = 3 + 0.45 * len(classes)
    figure = create_figure(height + 1, height)
    ax = figure.subplots()
    figure.colorbar(ax.imshow(percent, "Blues", clim=(0, 100)), label="Share of the true class (%)")
    for (row, column), value in np.ndenumerate(percent):
        colour = "white" if value > 55 else "black"
        if value >= 0.5:
            ax.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour)
    ax.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
    ax.set_yticks(range(len(classes)), classes)
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.set_title(f"System {result.get_label()}\non {result.dataset['name']}")
    return figure


def draw_robustness(selected: list[Result]) -> Figure:
    """Draw one panel for each dataset's table, with one point per row."""
    groups = results.group_by_data([r for r in selected if r.seen.any() and not r.seen.all()])
    if not groups:
        raise UserError("there is no run with both seen and unseen clips; train one first")
    figure = create_figure(9, 7 * len(groups))
    families = list(dict.fromkeys(row.feature.split("_")[0] for row in SYSTEMS.values()))
    for ax, group in zip(figure.subplots(len(groups), squeeze=False).flat, groups, strict=True):
        shared_overrides = tables.list_shared_overrides(group)
        handles = {}
        points = []
        labels = []
        for result in group:
            accuracies = evaluate.compute_accuracies(result)
            family = result.settings["feature"].split("_")[0]
            colour = f"C{families.index(family) if family in families else 9}"
            points.append((accuracies["seen"].mean, accuracies["unseen"].mean))
            handles[DISPLAY_NAMES.get(family, family)] = ax.scatter(*points[-1], 25, color=colour)
            labels.append(result.get_label(shared_overrides))
        ax.margins(0.15)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        ax.set_title(f"{result.dataset['name']}\n{' '.join(shared_overrides)}".strip())
        handles["seen = unseen"] = ax.axline((0, 0), slope=1, color="grey", linestyle=":")
        ax.set_xlabel(f"Accuracy, seen {result.domain_field} (%)")
        ax.set_ylabel(f"Accuracy, unseen {result.domain_field} (%)")
        ax.legend(handles.values(), handles.keys(), loc="upper left", bbox_to_anchor=(1, 1))
        label_points(ax, points, labels)
    return figure


def label_points(ax: Any, points: list[tuple[float, float]], labels: list[str]) -> None:
    """Put each label on the side of its point that is farthest from other points and labels."""
    to_inches = ax.transData + ax.figure.dpi_scale_trans.inverted()
    occupied = list(72 * to_inches.transform(points))  # in typographic points
    directions = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1)])
    for index, label in enumerate(labels):
        offsets = directions * [6 + 2.3 * len(label), 10]  # to the centre of the label
        distances = np.linalg.norm(occupied[index] + offsets[:, None] - np.array(occupied), axis=-1)
        distances[:, index] = 20  # any larger distance is equally good
        offset = offsets[distances.min(axis=1).argmax()]
        style = {"textcoords": "offset points", "ha": "center", "va": "center", "size": 8}
        ax.annotate(label, points[index], offset, **style)
        occupied.append(occupied[index] + offset)


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("figure", choices=list(INPUT_COUNTS))
    parser.add_argument("inputs", nargs="*", metavar="INPUT")
    parser.add_argument("--out", type=Path, default=Path("figures"), help="default: figures/")
    parser.add_argument("--dataset", help="whose runs to draw")
    parser.add_argument("--reference", default="a", help="the device that mapping maps to")
    parser.add_directory_options("runs")
    args = parser.parse_intermixed_args(argv)
    if len(args.inputs) not in INPUT_COUNTS[args.figure]:
        parser.error(f"{args.figure} cannot be drawn from {len(args.inputs)} inputs")
    if not find_spec("matplotlib"):
        raise UserError("the figures need matplotlib; run `pip install matplotlib`")
    os.environ["MPLBACKEND"] = "agg"  # a notebook sets a backend that this environment may lack

    draw = globals()[f"draw_{args.figure}"]
    if args.figure == "mapping":
        figure = draw(args.inputs[0], args.reference.lower())
    elif args.figure in ("decomposition", "losses", "wavelets"):
        figure = draw(*args.inputs)
    elif args.inputs:
        figure = draw([results.resolve_result(x, [args.runs], args.dataset) for x in args.inputs])
    else:
        figure = draw(results.load_results([], [args.runs], args.dataset, validate=False))
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.figure}.png"
    figure.savefig(path, dpi=110)
    log(f"wrote {path}")


if __name__ == "__main__":
    run_script(main)
