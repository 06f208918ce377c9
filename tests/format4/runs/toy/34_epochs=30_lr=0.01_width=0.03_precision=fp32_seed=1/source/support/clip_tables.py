"""Reading clip tables (CSV files) and class directories into rows.

A row maps the columns filename, scene_label and, where present, split and domain to text.
"""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from support.audio import SUFFIX_PATTERN, list_audio_files, list_directory
from support.utils import UserError, fold_case, log

type Row = dict[str, str]

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = "\t;,|"
COLUMNS = ["filename", "scene_label", "split"]
COLUMN_ALIASES = {"label": "scenelabel", "class": "scenelabel", "file": "filename"}
SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= {"val": "val", "valid": "val", "validation": "val"}


def normalise_columns(titles: Sequence[str]) -> list[str]:
    """Return a key for each column title that ignores case, punctuation and COLUMN_ALIASES."""
    keys = [re.sub(r"[\W_]", "", title).lower() for title in titles]
    for index, key in enumerate(keys):
        if key in COLUMN_ALIASES and COLUMN_ALIASES[key] not in keys:
            keys[index] = COLUMN_ALIASES[key]
    return keys


def find_header(lines: list[str], columns: list[str]) -> tuple[int, str] | None:
    """Return the index and the delimiter of the first line that names all `columns`."""
    expected_keys = set(normalise_columns(columns))
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            if expected_keys <= set(normalise_columns(line.split(delimiter))):
                return index, delimiter
    return None


def find_headerless_start(lines: list[str]) -> tuple[int, str] | None:
    """Return (0, delimiter) if the first non-blank line starts with an audio file's name."""
    first_line = next((line for line in lines if line.strip()), "")
    for delimiter in DELIMITERS:
        if delimiter in first_line and SUFFIX_PATTERN.search(first_line.partition(delimiter)[0]):
            return 0, delimiter
    return None


def parse_lines(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) from lines[start:]. A quoted cell may span several lines, but
    not one that names an audio file: that indicates an unclosed quote."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    while (index := start + reader.line_num) < len(lines):
        message = f'{path}, line {index + 1}, opens a quote (") that it does not close; delete it'
        try:
            cells = next(reader)
        except csv.Error:
            raise UserError(message) from None
        for line in lines[index + 1 : start + reader.line_num]:
            if delimiter in line and SUFFIX_PATTERN.search(line):
                raise UserError(message)
        yield index + 1, cells


def read_table(path: Path, required: list[str], optional: Sequence[str] = ()) -> list[Row]:
    """Return rows with the `required` columns, and the `optional` ones that have any value."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    header_start = find_header(lines, required)
    start = header_start or find_headerless_start(lines)
    if not start:
        raise UserError(f"{path} needs a header line with the columns {', '.join(required)}")
    numbered_cells = list(parse_lines(path, lines, *start))
    titles = numbered_cells.pop(0)[1] if header_start else required

    keys, indices = normalise_columns(titles), {}
    padded_rows = [cells + [""] * len(keys) for _, cells in numbered_cells]
    for column in [*required, *optional]:
        (key,) = normalise_columns([column])
        is_used = key in keys and any(cells[keys.index(key)] for cells in padded_rows)
        if column in required or is_used:
            if keys.count(key) != 1:
                raise UserError(f"{path} has {keys.count(key)} columns named {column}; expected 1")
            indices[column] = keys.index(key)

    rows = []
    for (line_number, cells), padded_cells in zip(numbered_cells, padded_rows, strict=True):
        row = {column: padded_cells[index].strip() for column, index in indices.items()}
        if not any(row.values()) or cells == titles:
            continue
        empty_columns = [column for column, value in row.items() if not value]
        if empty_columns or any(cells[len(keys) :]):
            reason = f"no {empty_columns[0]}" if empty_columns else f"over {len(keys)} cells"
            raise UserError(f"{path}, line {line_number}, has {reason}; correct or delete it")
        rows.append(row)
    return rows


def resolve_names(directory: Path, names: list[str]) -> list[str]:
    """Return each relative file name with forward slashes and the letter case it has on disk."""

    @cache
    def index_directory(parent: str) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in os.listdir(directory / parent) if (directory / parent).is_dir() else []:
            spellings.setdefault(fold_case(name), []).append(name)
        return spellings

    @cache
    def resolve_name(name: str) -> str:
        parent, slash, base_name = name.rpartition("/")
        prefix = "" if parent == "." or not slash else f"{resolve_name(parent)}/"
        spellings = index_directory(prefix).get(fold_case(base_name), [])
        return prefix + (spellings[0] if len(spellings) == 1 else base_name)

    return [resolve_name(name.replace("\\", "/").replace("/./", "/")) for name in names]


def read_clip_table(
    path: Path, directory: Path, required: list[str], optional: Sequence[str] = ()
) -> list[Row]:
    """Return the table's rows, with canonical splits and file names resolved in `directory`."""
    rows = read_table(path, required, optional)
    names = resolve_names(directory, [row["filename"] for row in rows])
    for row, name in zip(rows, names, strict=True):
        row["filename"] = name
        if "split" in row:
            if row["split"].lower() not in SPLIT_ALIASES:
                raise UserError(
                    f"{path}: {name} has split='{row['split']}'; use train, val or test"
                )
            row["split"] = SPLIT_ALIASES[row["split"].lower()]
    return rows


def read_labels(directory: Path, table_name: str) -> list[tuple[str, str]]:
    """Return (file name, label) pairs from `table_name`.csv as in TAU, or .txt as in TUT."""
    for name in resolve_names(directory, [f"{table_name}.csv", f"{table_name}.txt"]):
        if (directory / name).exists():
            rows = read_clip_table(directory / name, directory, COLUMNS[:2])
            return [(row["filename"], row["scene_label"]) for row in rows]
    raise UserError(f"{directory} lacks the clip table {table_name}.csv; restore it")


def find_split_tables(directory: Path) -> list[Path]:
    """Return the text files that assign audio files to splits, including malformed ones."""
    paths = []
    for path in list_directory(directory):
        if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
            lines = path.read_text(errors="ignore").replace("\0", "").splitlines()
            text = "\t".join(line for line in lines if SUFFIX_PATTERN.search(line))
            cells = {cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", text.lower())}
            splits = {SPLIT_ALIASES[cell] for cell in cells & SPLIT_ALIASES.keys()}
            if len(splits) > 1 or find_header(lines, COLUMNS):  # "train" alone may be a class
                paths.append(path)
    return paths


def find_split_directories(directory: Path) -> dict[Path, str]:
    """Return the subdirectories that are named after a split, with that split."""
    paths = [path for path in list_directory(directory) if path.name.lower() in SPLIT_ALIASES]
    return {path: SPLIT_ALIASES[path.name.lower()] for path in paths}


def read_split_directories(directory: Path) -> list[Row]:
    """Return a row for each audio file in `directory`/SPLIT/CLASS/."""
    rows, splits = [], find_split_directories(directory)
    for path in list_directory(directory):
        if path in splits:
            rows += read_class_directories(directory, path, splits[path])
        elif path.is_dir() or SUFFIX_PATTERN.fullmatch(path.suffix):
            log(f"{path} is not used, as it is outside train/, val/ and test/")
    return rows


def read_class_directories(root: Path, directory: Path, split: str) -> list[Row]:
    """Return a row for each audio file in `directory`/CLASS/, named relative to `root`."""
    rows = []
    for path in list_audio_files(directory):
        if not path.exists():
            raise UserError(f"{path} is a link to a missing target; repair or delete it")
        if path.parent == directory:
            raise UserError(f"{path} has no class; move it into {directory.name}/CLASS/")
        name, label = path.relative_to(root).as_posix(), path.relative_to(directory).parts[0]
        rows.append({"filename": name, "scene_label": label, "split": split})
    labels = {row["scene_label"] for row in rows}
    for path in list_directory(directory):
        if labels and path.is_dir() and path.name not in labels:
            log(f"{path} has no audio files, so that class has no {split} clips")
    return rows
