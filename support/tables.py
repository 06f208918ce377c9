"""Results -> tables in text, Markdown, LaTeX or CSV. Every cell stays text."""

import csv
import io
import math
import re
from datetime import datetime
from typing import NamedTuple

from support import published
from support.datasets import TAU_TITLES
from support.results import SUBSETS, Result, group_by_data, mark_versions
from support.utils import UserError
from systems import SYSTEMS, TABLES, get_paper_datasets

type Row = dict[str, str]  # column -> cell. In "Overall#city", the part from # on is not printed

NAME_COLUMNS = ["Source", "ID", "System", "Settings changed", "Directory"]
LEFT_ALIGNED_COLUMNS = [*NAME_COLUMNS, "Device", "City", "Domain", "No.", "Class", "Subset"]
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
LATEX_ESCAPES |= {"[": "{[}", "*": "{*}"}  # which would be an argument of a preceding \\
# If the document loads graphicx, a table that is wider than the line shrinks to fit it.
LATEX_TEMPLATE = r"""\begin{table}\centering\providecommand{\resizebox}[3]{#3}
\caption{%s}\smallskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{%s}\hline
%s\hline
%s\hline
\end{tabular}}
\end{table}"""
ESCAPES = {
    "text": {},
    "markdown": {character: f"\\{character}" for character in "\\`*_[]<>|&$~"},
    "latex": LATEX_ESCAPES,
}


class Table(NamedTuple):
    caption: str
    rows: list[Row]
    notes: list[str]


def list_columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def format_table(table: Table, output_format: str) -> str:
    """Return the table as text, Markdown or LaTeX."""
    escapes = str.maketrans(ESCAPES[output_format] | dict.fromkeys("\t\r\n", " "))
    caption, *notes = [text.translate(escapes) for text in [table.caption, *table.notes]]
    columns = []
    alignments = ""
    for column in list_columns(table.rows):
        cells = [column.partition("#")[0], *(row.get(column, "") for row in table.rows)]
        cells = [cell.translate(escapes) for cell in cells]
        alignments += "l" if column in LEFT_ALIGNED_COLUMNS else "r"
        pad = str.ljust if column in LEFT_ALIGNED_COLUMNS else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    header, *rows = zip(*columns, strict=True)

    if output_format == "markdown":
        rule = ["--:" if alignment == "r" else "---" for alignment in alignments]
        body = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        return "\n\n".join([f"**{caption}**", body, *notes])
    if output_format == "latex":
        header_line, *lines = [" & ".join(row) + r" \\" for row in [header, *rows]]
        caption = " ".join([f"{caption}.", *notes])
        return LATEX_TEMPLATE % (caption, alignments, header_line, "\n".join(lines))
    header_line, *lines = ["  ".join(row) for row in [header, *rows]]
    lines = [caption, header_line, "-" * len(header_line), *lines, *notes]
    return "\n".join(line.rstrip() for line in lines)


def is_formula(cell: str) -> bool:
    """Return whether a spreadsheet would evaluate `cell`."""
    return bool(re.match(r"\s*[=+\-@]", cell)) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)


def format_csv(rows: list[list[str]], delimiter: str = ",", escape_formulas: bool = True) -> str:
    if escape_formulas:
        rows = [[f"'{cell}" if is_formula(cell) else cell for cell in row] for row in rows]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def print_tables(tables: list[Table], csv_rows: list[Row], output_format: str) -> None:
    """Print `csv_rows` if the format is CSV, and `tables` otherwise."""
    if output_format == "csv":
        header = list_columns(csv_rows) or ["dataset", "system", "name", *SUBSETS]
        rows = [[row.get(column, "") for column in header] for row in csv_rows]
        print(format_csv([header, *rows]), end="")
    else:
        print("\n\n".join(format_table(table, output_format) for table in tables if table.rows))


def print_results(results: list[Result], ids: list[str], output_format: str) -> None:
    """Print the accuracy tables, in the order of `ids` or of SYSTEMS, and any breakdowns."""
    order = {system.casefold(): index for index, system in enumerate(ids or SYSTEMS)}
    results = sorted(results, key=lambda result: result.overrides)
    results.sort(key=lambda r: (r.dataset["name"], order.get(r.system.casefold(), len(order))))
    mark_versions(results)
    tables = build_accuracy_tables(results, ids)
    for result in results:
        tables += build_breakdown_tables(result)
    print_tables(tables, list(map(build_csv_row, results)), output_format)


def build_accuracy_tables(results: list[Result], ids: list[str]) -> list[Table]:
    """Return one table per version of the data. One version of each TAU set, preferably an official
    one, fills the papers' tables instead, and one more table for its other systems."""
    groups = group_by_data(results)
    tables = []
    test_groups = [g for g in groups if not (g[0].is_validation or g[0].test_argument)]
    test_groups.sort(key=lambda group: (any(r.dataset["official"] for r in group), len(group)))
    preferred_groups = {group[0].dataset["name"]: group for group in test_groups}
    tau_results = [result for name in TAU_TITLES for result in preferred_groups.get(name, [])]
    remaining = tau_results
    for title, table_ids in TABLES.items():
        table_results = [result for result in tau_results if result.system in table_ids]
        is_requested = not ids or set(map(str.upper, ids)) == set(table_ids)
        if is_requested and (table_results or not results):
            tables.append(build_accuracy_table(title, table_results, table_ids))
            remaining = [result for result in remaining if result.system not in table_ids]
    tables.append(build_accuracy_table("Results", remaining, []))

    kinds = [(group[0].dataset["name"], group[0].is_validation) for group in groups]
    for group, kind in zip(groups, kinds, strict=True):
        title = "Validation" if group[0].is_validation else "Results"
        if kinds.count(kind) > 1:
            timestamp = max(run.record["finished"] for result in group for run in result.runs)
            title += f" ({group[0].dataset['root']}, {group[0].dataset['base_digest'][:8]},"
            title += f" last trained {datetime.fromisoformat(timestamp).astimezone():%F %R %Z})"
        if group[0] not in tau_results:
            tables.append(build_accuracy_table(title, group, []))
    return tables


def build_accuracy_table(title: str, results: list[Result], ids: list[str]) -> Table:
    """Put the results' datasets side by side. Each system in `ids` gets a row, even if empty."""
    # Copies of one dataset share their columns. A TAU set's domain field equals its name.
    names = {result.dataset["base_digest"]: result.dataset["name"] for result in results}
    domain_fields = {name: name for system in ids for name in get_paper_datasets(system)}
    for result in results:
        name = names[result.dataset["base_digest"]]
        domain_fields[name] = domain_fields.get(name) or result.domain_field
    shared = list_shared_overrides(results)
    rows: dict[tuple, Row] = {}
    for system in dict.fromkeys([*ids, *(result.system for result in results)]):
        system_results = [result for result in results if result.system == system]
        if system in SYSTEMS and not system_results:
            rows[(system,)] = {"ID": system, "System": published.describe_system(system)}
        for result in system_results:
            name = names[result.dataset["base_digest"]]
            row = {"Source": result.source_label, "ID": system}
            row["System"] = result.name + result.stale_mark
            row["Settings changed"] = " ".join(o for o in result.overrides if o not in shared)
            row["Directory"] = str(result.directory) if result.has_other_versions else ""
            row = rows.setdefault(tuple(row.values()), row)  # the datasets share a row
            for subset in result.accuracies:
                row[get_column(subset, domain_fields[name], name)] = format_accuracy(result, subset)
            row["Seeds"] = f"{row.get('Seeds', '')}/{len(result.scores)}".lstrip("/")

    columns = [column for column in NAME_COLUMNS if any(row.get(column) for row in rows.values())]
    for name, field in domain_fields.items():
        columns += [get_column(s, field, name) for s in (SUBSETS if field else ["overall"])]
    notes = []
    if any(len(result.scores) > 1 for result in results):
        columns.append("Seeds")
        notes.append("Mean ± standard deviation over seeds.")
    if any(result.published_accuracies for result in results):
        notes.append("In brackets: the published accuracy.")
    caption = f"{title}: accuracy (%) on {describe_data(results, list(domain_fields))}"
    full_rows = [{column: row.get(column, "") for column in columns} for row in rows.values()]
    return Table(caption, full_rows, notes + list_notes(results))


def get_column(subset: str, domain_field: str, dataset_name: str) -> str:
    title = "Overall" if subset == "overall" else f"{subset.title()} {domain_field}"
    return f"{title}#{dataset_name}"


def format_accuracy(result: Result, subset: str) -> str:
    mean, std = result.accuracies[subset]
    text = f"{mean:.1f}" if std is None else f"{mean:.1f} ± {std:.1f}"
    if result.published_accuracies:
        text += f" ({result.published_accuracies[subset]:.1f})"
    return text


def describe_data(results: list[Result], dataset_names: list[str]) -> str:
    """Return the end of a caption: the data, and the overrides that all `results` share."""
    text = " and ".join(TAU_TITLES.get(name, name) for name in dict.fromkeys(dataset_names))
    if results and results[0].test_argument:
        text = f"{results[0].test_argument}, trained on {text}"
    shared = list_shared_overrides(results)
    return f"{text}, with {' '.join(shared)}" if shared else text


def list_shared_overrides(results: list[Result]) -> list[str]:
    """Return the overrides that hold for all `results`, as overrides or in their systems' rows."""
    shared = list(dict.fromkeys(text for result in results for text in result.overrides))
    for result in results:
        settings = [f"{name}={value}" for name, value in result.settings.items()]
        shared = [text for text in shared if text in result.overrides + settings]
    return shared


def list_notes(results: list[Result]) -> list[str]:
    notes = list(dict.fromkeys(result.overlap_note for result in results if result.overlap_note))
    marked = [result for result in results if result.stale_mark]
    for reason in dict.fromkeys(result.stale_reason for result in marked):
        systems = dict.fromkeys(r.system for r in marked if r.stale_reason == reason)
        notes.append(f"[stale] {', '.join(systems)}: {reason}.")
    return notes


def build_breakdown_tables(result: Result) -> list[Table]:
    if not (breakdown := result.breakdown):
        return []
    summary = {"Accuracy (%)": f"{result.accuracies['overall'].mean:.1f}"}
    summary["95% interval"] = "{:.1f} to {:.1f}".format(*breakdown.interval)
    summary["Log loss"] = f"{breakdown.log_loss:.3f}"
    summary |= {key.capitalize().replace("_", "-"): f"{n:,}" for key, n in result.cost.items()}
    data = describe_data([result], [result.dataset["name"]])
    caption = f"System {result.get_label(result.overrides)} on {data}"
    note = f"From {', '.join(str(run.directory) for run in result.runs)}."
    tables = [Table(caption, [summary], [note])]
    for field, groups in breakdown.groups.items():
        rows = []
        for name, (clip_count, accuracy, subset) in groups.items():
            row = {field.title(): name} | ({"Subset": subset} if subset else {})
            rows.append(row | {"Clips": str(clip_count), "Accuracy (%)": f"{accuracy:.1f}"})
        tables.append(Table(f"Per {field}", rows, []))
    rows = []
    for index, name in enumerate(result.dataset["classes"]):
        counts = {str(j + 1): str(count) for j, count in enumerate(breakdown.confusion[index])}
        rows.append({"No.": str(index + 1), "Class": name} | counts)
    caption = "Confusion matrix: clips by true class (rows) and predicted class"
    if len(result.scores) > 1:
        caption += f", summed over {len(result.scores)} seeds"
    return [*tables, Table(caption, rows, [])]


def build_csv_row(result: Result) -> Row:
    row = {"dataset": result.dataset["name"], "system": result.system, "name": result.name}
    row |= dict.fromkeys(SUBSETS, "")
    row |= {"changed": " ".join(result.overrides), "stale": "yes" if result.stale_reason else "no"}
    row["seeds"] = str(len(result.scores))
    for subset, (mean, std) in result.accuracies.items():
        row |= {subset: f"{mean:.2f}", f"{subset}_std": "" if std is None else f"{std:.2f}"}
    row |= {f"published_{subset}": str(x) for subset, x in result.published_accuracies.items()}
    row |= {key: str(result.cost.get(key, "")) for key in ("parameters", "multiply_adds")}
    if breakdown := result.breakdown:
        row["interval_low"], row["interval_high"] = (f"{x:.2f}" for x in breakdown.interval)
        row["log_loss"] = f"{breakdown.log_loss:.4f}"
        for field, groups in breakdown.groups.items():
            row |= {f"{field}:{name}": f"{group.accuracy:.2f}" for name, group in groups.items()}
    if result.source_label:
        row["source"] = result.source_label
    row |= {"data": result.dataset["base_digest"], "folder": str(result.directory)}
    if result.test_argument:
        row |= {"test": result.test_argument, "overlap": result.overlap_note}
    for name, value in result.settings.items():
        row[f"setting:{name}" if name in row else name] = str(value)
    return row | {"seed": " ".join(str(run.settings["seed"]) for run in result.runs)}


def print_comparison(
    first: Result, second: Result, differences: dict[str, tuple[float, ...]], output_format: str
) -> None:
    """Print `differences`, which has both accuracies and the interval's half-width per subset."""
    mark_versions([first, second])
    metadata = {}
    notes = []
    shared = list_shared_overrides([first, second])
    for prefix, result in ("first", first), ("second", second):
        for column, cell in build_csv_row(result).items():
            if column not in SUBSETS and not column.startswith("published_"):
                metadata[f"{prefix}_{column}"] = cell
        seeds = f"{len(result.scores)} seeds" if len(result.scores) > 1 else "one seed"
        notes.append(f"{prefix.title()}: {result.get_label(shared)} ({result.name}), {seeds}.")
    if min(len(first.scores), len(second.scores)) == 1:
        notes.append("One seed cannot show how much seeds differ; run_all.sh takes --seeds 3.")
    if first.dataset["digest"] != second.dataset["digest"]:
        notes.append("The two were trained on different data.")
    if (first.seen != second.seen).any():
        notes.append("Clips that are seen for only one of the two count in Overall alone.")

    rows = []
    csv_rows = []
    for subset, (a, b, half_width) in differences.items():
        cells = {"first": f"{a:.1f}", "second": f"{b:.1f}", "difference": f"{b - a:+.1f}"}
        low, high = f"{b - a - half_width:+.1f}", f"{b - a + half_width:+.1f}"
        if math.isinf(half_width):
            low = high = ""
        csv_rows.append({"side": subset} | cells | {"low": low, "high": high} | metadata)
        row = {"Subset": get_column(subset, first.domain_field, "").removesuffix("#")}
        row |= {column.title(): cell for column, cell in cells.items()}
        rows.append(row | {"95% interval": f"{low} to {high}" if low else "undefined"})
    metric = "validation accuracy" if first.is_validation else "accuracy"
    data = describe_data([first, second], [first.dataset["name"], second.dataset["name"]])
    notes += list_notes([first, second])
    table = Table(f"Second minus first: {metric} (%) on {data}", rows, notes)
    print_tables([table], csv_rows, output_format)


def print_published(ids: list[str], dataset_argument: str | None, output_format: str) -> None:
    tables = []
    csv_rows: dict[tuple[str, str], Row] = {}
    for title, table_ids in TABLES.items():
        rows: dict[str, Row] = {}
        for system in [system for system in table_ids if system in (ids or SYSTEMS)]:
            name = published.describe_system(system)
            for dataset in [dataset_argument] if dataset_argument else TAU_TITLES:
                for subset, accuracy in published.get_accuracies(name, dataset).items():
                    row = rows.setdefault(system, {"ID": system, "System": name})
                    row[get_column(subset, dataset, dataset)] = str(accuracy)
                    csv_row = {"dataset": dataset, "system": system, "name": name}
                    csv_rows.setdefault((dataset, system), csv_row)[subset] = str(accuracy)
        caption = f"{title}: accuracy (%) as published by Wu and Lee"
        tables.append(Table(caption, list(rows.values()), []))
    if not csv_rows:
        raise UserError("the papers have no accuracy for that system and dataset")
    print_tables(tables, list(csv_rows.values()), output_format)
