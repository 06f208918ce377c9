"""Figures of finished runs, for figures.py."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D
lazy from scipy import stats

import evaluate
from support import published, results, tables
from support.published import DISPLAY_NAMES
from support.results import Result
from support.utils import UserError
from systems import SYSTEMS

METHODS = ["Plain", "LSMN or [-1 0 1]", "DLDS", "Bin mask", "RFL, defocus", "RFL, RCE"]
MARKERS = {"No decomposition": "s", "SDBD": "o", "HPSS": "^"}
MIN_SYSTEM_COUNT = 3  # for a correlation


def draw_curves(selected: list[Result]) -> Figure:
    """Draw one panel for each metric in the runs' histories, including a loss of your own."""
    curves: dict[str, dict[int, list[float]]] = {}
    for index, result in enumerate(selected):
        history = result.runs[0].record["history"]
        for name in history[-1]:
            values = [entry.get(name, np.nan) for entry in history]
            if name not in ("epoch", "lr", "seconds", "hardware") and any(values):
                curves.setdefault(name, {})[index] = values
    figure = Figure((3 + 4 * len(curves), 4.6))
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
    figure = Figure((height + 1, height))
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
    figure = Figure((9, 7 * len(groups)))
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


def get_method(settings: dict[str, Any]) -> str:
    """Return what a published system does about S_long, as one of METHODS."""
    if settings["aux_loss"] != "none":
        return "RFL, RCE" if settings["aux_loss"] == "rce" else "RFL, defocus"
    if settings["dlds"]:
        return "DLDS"
    if settings["mask_long"]:
        return "Bin mask"
    return "LSMN or [-1 0 1]" if settings["feature"] in ("lsmn", "scalogram_diff") else "Plain"


def get_marker(feature: str) -> str:
    if "sdbd" in feature:
        return MARKERS["SDBD"]
    return MARKERS["HPSS" if feature == "hpss" else "No decomposition"]


def get_reference(result: Result) -> dict[str, float]:
    """Return the published accuracies of the result's system: on Multi-City for that dataset, and
    on Multi-Device for any other."""
    dataset_name = "city" if result.dataset["name"] == "city" else "device"
    return published.get_accuracies(result.name, dataset_name)


def group_by_recipe(selected: list[Result]) -> list[list[Result]]:
    """Return the published systems that share their data and overrides. Of a row's versions, the
    current one counts, or else the newest."""
    groups: dict[tuple, dict[str, Result]] = {}
    for result in sorted(selected, key=lambda result: not result.stale_reason):
        has_both_subsets = result.seen.any() and not result.seen.all()
        if get_reference(result) and has_both_subsets and not result.is_validation:
            key = result.dataset["base_digest"], *result.overrides
            groups.setdefault(key, {})[result.name] = result
    return [list(group.values()) for group in groups.values() if len(group) >= MIN_SYSTEM_COUNT]


def measure_agreement(theirs: np.ndarray, ours: np.ndarray, is_official: bool) -> tables.Row:
    row = {"Systems": str(len(ours)), "Pearson": "undefined", "Spearman": "undefined"}
    if np.ptp(ours) and np.ptp(theirs):
        row["Pearson"] = f"{stats.pearsonr(theirs, ours).statistic:.2f}"
        row["Spearman"] = f"{stats.spearmanr(theirs, ours).statistic:.2f}"
    if is_official:  # on other data, the accuracies have no reason to be equal
        row["Mean absolute difference"] = f"{np.abs(ours - theirs).mean():.1f}"
    return row


def draw_agreement(selected: list[Result]) -> Figure:
    """Draw each system's accuracy against the published one, and print the correlations."""
    groups = group_by_recipe(selected)
    if not groups:
        raise UserError(
            f"agreement needs {MIN_SYSTEM_COUNT} published systems with the same options, on a"
            " dataset with seen and unseen clips; train more with run_all.sh"
        )
    figure = Figure((13, 6.5 * len(groups)))
    output_tables = []
    for axes, group in zip(figure.subplots(len(groups), 2, squeeze=False), groups, strict=True):
        is_official = bool(group[0].published_accuracies)
        data = tables.describe_data(group, [group[0].dataset["name"]])
        rows = []
        for ax, subset in zip(axes, ["seen", "unseen"], strict=True):
            theirs = np.array([get_reference(result)[subset] for result in group])
            ours = np.array([evaluate.compute_accuracies(result)[subset].mean for result in group])
            rows.append({"Subset": subset} | measure_agreement(theirs, ours, is_official))
            points = list(zip(theirs.tolist(), ours.tolist(), strict=True))
            for result, point in zip(group, points, strict=True):
                colour = f"C{METHODS.index(get_method(result.settings))}"
                ax.scatter(*point, 40, colour, get_marker(result.settings["feature"]))
            ax.margins(0.1)
            if is_official:
                ax.axline((theirs[0], theirs[0]), slope=1, color="grey", linestyle=":")
            ax.set_title(f"{subset.title()} {group[0].domain_field}: r = {rows[-1]['Pearson']}")
            ax.set(xlabel="Published accuracy on TAU (%)")
            ax.set_ylabel(f"Accuracy on {group[0].dataset['name']} (%)")
            label_points(ax, points, [result.system for result in group])
        axes[0].set_title(f"{data}\n{axes[0].get_title()}", fontsize="medium")
        axes[1].set_title(axes[1].get_title(), fontsize="medium")
        output_tables.append(tables.Table(f"Agreement with the papers on {data}", rows, []))
    styles = [(method, f"C{index}", "o") for index, method in enumerate(METHODS)]
    styles += [(name, "grey", marker) for name, marker in MARKERS.items()]
    handles = [Line2D([], [], linewidth=0, label=name, color=c, marker=m) for name, c, m in styles]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    tables.print_tables(output_tables, [], "text")
    return figure


def group_by_other_settings(group: list[Result], name: str) -> dict[str, list[Result]]:
    """Return, by label, the results that differ only in the setting `name`, in its order."""
    lines: dict[tuple, list[Result]] = {}
    for result in sorted(group, key=lambda result: result.settings[name]):
        others = {k: value for k, value in result.settings.items() if k not in (name, "seed")}
        key = repr(sorted(others.items())), result.runs[0].key.script, result.stale_mark
        lines.setdefault(key, []).append(result)
    lines = {key: line for key, line in lines.items() if len({r.settings[name] for r in line}) > 1}

    shared = tables.list_shared_overrides([result for line in lines.values() for result in line])
    labelled = {}
    for (_, script, stale_mark), line in lines.items():
        omitted = [name, *(text.partition("=")[0] for text in shared)]
        label = published.describe_settings(line[0].settings | {name: 0}, omitted)
        label = label.replace(f", {name} 0)", ")")  # alpha is part of a loss's name
        labelled[label + ("" if script == "train.py" else f" ({script})") + stale_mark] = line
    return labelled


def draw_setting(selected: list[Result], name: str) -> Figure:
    """Draw the accuracy against the setting `name`: the mean and the deviation over seeds."""
    name = name.replace("-", "_")  # as in its option
    # A run that is older than a setting was trained with its default.
    selected = [replace(result, settings=result.runs[0].key.settings) for result in selected]
    numeric = [r for r in selected if type(r.settings.get(name)) in (int, float) and r.scores.size]
    groups = [group_by_other_settings(group, name) for group in results.group_by_data(numeric)]
    groups = [lines for lines in groups if lines]
    if not groups:
        raise UserError(f"no two rows differ only in a numeric setting '{name}'; train such runs")
    figure = Figure((13, 5 * len(groups)))
    panels = figure.subplots(len(groups), 2, sharey="row", squeeze=False)
    for axes, lines in zip(panels, groups, strict=True):
        group = [result for line in lines.values() for result in line]
        for result in group:
            result.accuracies = evaluate.compute_accuracies(result)
        has_unseen = any("unseen" in result.accuracies for result in group)
        subsets = ["seen", "unseen"] if has_unseen else ["overall"]
        values = sorted({result.settings[name] for result in group})
        for ax, subset in zip_longest(axes, subsets):
            if not subset:
                ax.remove()
                continue
            for index, (label, line) in enumerate(lines.items()):
                line = [result for result in line if subset in result.accuracies]
                means = [result.accuracies[subset].mean for result in line]
                deviations = [result.accuracies[subset].std or 0 for result in line]
                style = f"C{index % 10}{'os^'[index // 10 % 3]}-"
                x = [result.settings[name] for result in line]
                ax.errorbar(x, means, deviations, fmt=style, label=label)
            if values[0] > 0 and values[-1] >= 10 * values[0]:
                ax.set_xscale("log")
                ax.minorticks_off()
            ax.set_xticks(values, [f"{value:g}" for value in values])
            metric = "Validation accuracy" if group[0].is_validation else "Accuracy"
            ax.set(xlabel=name, ylabel=f"{metric}, {subset} (%)")
        axes[0].set_title(tables.describe_data(group, [group[0].dataset["name"]]), size="medium")
        axes[len(subsets) - 1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return figure
