"""The command line: shared options, one option per field of Settings, and their limits."""

import argparse
import ast
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import features
from support.extraction import Feature, extract_test_signal
from support.utils import UserError
from systems import SYSTEMS, Settings
lazy from losses import AUXILIARY

PRECISIONS = ["auto", "bf16", "fp16", "fp32"]
MAX_FILTER_SIZE = 9999
MAX_WIDTH = 8


class Options(NamedTuple):
    """The options that cannot change a result. Each field has the name of its flag."""

    datasets: Path = Path("datasets")
    cache: Path = Path("cache")
    runs: Path = Path("runs")
    device: str | None = None
    eager: bool = False
    cache_gb: float = 25
    save_every: float = 120  # seconds
    keep: bool = False
    keep_features: bool = False
    overwrite: bool = False
    archives: Path | None = None
    base_url: str = "https://zenodo.org"


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None):
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def add_directory_options(self, *names: str) -> None:
        for name in names:
            self.add_argument(f"--{name}", type=Path, default=Path(name), help=f"default: {name}/")

    def add_device_option(self) -> None:
        self.add_argument("--device", type=parse_device, help="cpu, cuda or cuda:1")

    def add_download_options(self) -> None:
        add = self.add_argument
        add("--archives", type=Path, metavar="DIRECTORY", help="TAU archives or sets that you have")
        add("--base-url", default=Options().base_url, help="serves /records/NUMBER/files/NAME")

    def add_prepare_options(self) -> None:
        self.add_argument("--prepare", action="store_true", help="only download and extract")
        self.add_download_options()

    def add_training_options(self) -> None:
        add = self.add_argument
        defaults = Options()
        add("--dataset", help="device, city, a directory or a clip table (default: the TAU sets)")
        self.add_device_option()
        add("--eager", action="store_true", help="no compilation")
        add("--cache-gb", type=float, default=defaults.cache_gb, help="default: %(default)s")
        text = "minimum seconds between checkpoints (default: %(default)s; 0 is every epoch)"
        add("--save-every", type=float, default=defaults.save_every, help=text)
        text = "without the audio, accept cached features that other code extracted"
        add("--keep-features", action="store_true", help=text)
        add = self.add_mutually_exclusive_group().add_argument
        add("--keep", action="store_true", help="use a run, or features, even of other code")
        add("--overwrite", action="store_true", help="delete the old run once the new one finishes")
        self.add_directory_options("datasets", "cache", "runs")
        self.add_settings_options()

    def add_settings_options(self) -> None:
        """Add an option for each field of Settings, with the field's comment as its help."""
        group = self.add_argument_group("settings (default: as in the system's row of systems.py)")
        comments = dict(re.findall(r"(?m)^ +(\w+):.*  # (.*)$", inspect.getsource(Settings)))
        for name, annotation in typing.get_type_hints(Settings).items():
            converter = create_converter(annotation)
            keywords: dict[str, Any] = {"type": converter, "metavar": name.upper()}
            if annotation is bool:
                keywords = {"action": argparse.BooleanOptionalAction}
            text = comments.get(name, "").replace("%", "%%")
            keywords |= {"dest": f"settings.{name}", "default": argparse.SUPPRESS}
            group.add_argument(format_flag(name), help=text, **keywords)


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def create_converter(annotation: Any) -> Callable[[str], Any]:
    """Return a function that converts an option's text to the annotated type."""
    if annotation in (int, float, str):
        return annotation

    def parse_literal(text: str) -> Any:
        try:
            value = ast.literal_eval(text)  # such as None, 0.5 or 3,5
        except ValueError, SyntaxError:
            return text
        if tuple in (annotation, typing.get_origin(annotation)):
            return tuple(value) if isinstance(value, (tuple, list)) else (value,)
        if type(value) is int and float in typing.get_args(annotation):
            return float(value)
        return value

    return parse_literal


def parse_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text.lower()):
        raise UserError(f"--device must be cpu, cuda or an indexed GPU like cuda:1, not '{text}'")
    return text.lower()


def parse_system(text: str, known_ids: Iterable[str] = SYSTEMS) -> str:
    """Return the ID that equals `text` in any letter case."""
    for system in known_ids:
        if system.casefold() == text.casefold():
            return system
    raise UserError(f"there is no system '{text}'; `python train.py --list` prints the IDs")


def parse_choice(name: str, text: str, choices: list[str], hint: str = "") -> str:
    """Return the choice that equals `text` in any letter case."""
    for choice in [text] if text in choices else choices:
        if choice.lower() == text.lower():
            return choice
    raise UserError(f"{format_flag(name)} must be one of {', '.join(choices)}{hint}, not '{text}'")


def get_options(args: argparse.Namespace) -> Options:
    options = Options(**{k: value for k, value in vars(args).items() if k in Options._fields})
    check_limit(options, "cache_gb", options.cache_gb > 0, "above 0")
    check_limit(options, "save_every", options.save_every >= 0, "at least 0")
    return options


def get_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the command line gives, by field name."""
    overrides = {}
    for name, value in vars(args).items():
        if name.startswith("settings."):
            overrides[name.removeprefix("settings.")] = value
    return overrides


def check_limit(values: Settings | Options, name: str, is_valid: object, limit: str) -> None:
    if not is_valid:
        raise UserError(f"{format_flag(name)} must be {limit}, not {getattr(values, name)!r}")


def build_settings(system: str, overrides: dict[str, Any]) -> Settings:
    """Return the system's row with `overrides`. Raise UserError if it cannot train."""
    s = replace(SYSTEMS[system], **overrides)
    s = replace(
        s,
        feature=parse_choice("feature", s.feature, list(features.FEATURES), " (FEATURES' keys)"),
        aux_loss=parse_choice("aux_loss", s.aux_loss, ["none", *AUXILIARY], " (AUXILIARY's keys)"),
        precision=parse_choice("precision", s.precision, PRECISIONS),
    )
    is_valid_size = not s.size or (s.size % 2 and 3 <= s.size <= MAX_FILTER_SIZE)
    check_limit(s, "size", is_valid_size, f"an odd number from 3 to {MAX_FILTER_SIZE}")
    check_limit(s, "alpha", 0 <= s.alpha <= 1, "from 0 to 1")
    check_limit(s, "weight_decay", 0 <= s.weight_decay < math.inf, "finite and at least 0")
    check_limit(s, "batch_size", s.batch_size >= 2, "at least 2")
    check_limit(s, "epochs", s.epochs >= 1, "at least 1")
    check_limit(s, "lr", 0 < s.lr < math.inf, "finite and above 0")
    check_limit(s, "width", 0 < s.width <= MAX_WIDTH, f"above 0 and at most {MAX_WIDTH}")
    check_limit(s, "tag", re.fullmatch(r"[\w.+-]{0,60}", s.tag), "up to 60 letters, digits or .+-_")
    check_limit(s, "seed", 0 <= s.seed < 2**32, f"from 0 to {2**32 - 1}")
    if s.validate and s.all_clips:
        raise UserError("--all-clips leaves no clips for --validate; drop one of them")
    if s.aux_loss == "none" and "alpha" in overrides:
        raise UserError(f"--alpha={s.alpha} has no effect with --aux-loss=none")
    if s.mask_long and s.dlds:
        raise UserError("--dlds leaves no S_long for --mask-long; drop one of them")
    check_feature(s, is_size_override="size" in overrides)
    return s


def check_feature(s: Settings, is_size_override: bool) -> None:
    """Extract the feature from the test signal, and check its shape against the settings."""
    feature = Feature(44100, s.feature, s.size)
    try:
        segments, _ = extract_test_signal(feature)
    except ValueError as error:
        if s.size:
            raise
        raise UserError(f"--feature={s.feature} fails without a --size ({error})") from None
    if segments.shape[2:] != (features.BANDS, features.SEGMENT_FRAMES):
        raise UserError(
            f"--feature={s.feature} gives segments of shape {segments.shape[1:]}; expected"
            f" (components, {features.BANDS}, {features.SEGMENT_FRAMES}), from BANDS and"
            " SEGMENT_FRAMES in features.py"
        )
    if is_size_override and s.size:
        other_segments, _ = extract_test_signal(feature._replace(size=3 if s.size > 3 else 5))
        if other_segments.tobytes() == segments.tobytes():
            raise UserError(f"--size={s.size} has no effect on --feature={s.feature}")
    if segments.shape[1] == 1 and s.dlds:
        raise UserError(f"--dlds requires at least 2 components; --feature={s.feature} has 1")
    if segments.shape[1] == 1 or s.dlds:
        if s.aux_loss != "none":
            reason = "--dlds discards it" if s.dlds else f"--feature={s.feature} has 1 component"
            raise UserError(f"--aux-loss={s.aux_loss} requires a separate S_long, but {reason}")
