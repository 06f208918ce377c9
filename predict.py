"""Print the scene of each recording.

python predict.py --system 34 street.mp3 more_recordings/
python predict.py --model a/model.pt --model b/model.pt --segments walk.flac
"""

import glob
import sys
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import torch
lazy from tqdm import tqdm

import data
import features
from features import HOP_SECONDS, SEGMENT_FRAMES
from support import audio, cli, results, snapshots, tables
from support.audio import Block
from support.extraction import Feature
from support.utils import UserError, log, run_script, show_progress
lazy from models import Network, compute_clip_score
lazy from support import devices, model_files

BATCH_SIZE = 32  # segments


class Recording(NamedTuple):
    name: str  # in the output
    path: Path


class Chunk(NamedTuple):
    seconds: float
    scores: np.ndarray  # (models, segments, classes)


class Model:
    def __init__(self, network: Network, contents: dict):
        self.network = network
        self.contents = contents  # of model.pt
        self.settings = model_files.parse_settings(contents)
        dataset = contents["dataset"]
        self.classes: list[str] = dataset["classes"]
        self.feature = Feature(dataset["rate"], self.settings.feature, self.settings.size)
        self.clip_frames: int = dataset["clip_frames"]  # of the dataset's longest clip
        self.file_rates = dataset.get("file_rates")  # the training files' lowest and highest

    def scores(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """Return (classes,) scores for a mono or stereo wave, as soundfile reads it."""
        return average_chunks(score_chunks([self], [audio.convert_to_block(wave, rate)]))[0]

    def embed(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """Return the convolutions' output: (segments, channels, frequency, time)."""
        outputs = []
        for chunk in self.split_chunks([audio.convert_to_block(wave, rate)]):
            for x in self.split_batches(extract_segments(chunk, self.feature)):
                with torch.no_grad():
                    outputs.append(self.network.convolutions(self.network.normalise(x)))
        return torch.cat(outputs).cpu().numpy()

    def save(self, path: str | Path) -> None:
        """Write the network as it is now, such as after pruning, for `load` and --model."""
        path = Path(path)
        if path.is_dir() or (path.name == "model.pt" and path.with_name("run.json").exists()):
            raise UserError(f"{path} is a directory or a run's own model; name a new file")
        device = self.network.mean.device
        try:
            logits = model_files.compute_logits(self.network.cpu(), self.contents)
            # By attribute, since the state_dict of a pruned or parametrised layer has other keys.
            state = {key: attrgetter(key)(self.network).detach() for key in self.contents["state"]}
            contents = self.contents | {"state": state, "logits": logits.tolist()}
            model_files.build_network(contents, path)
        except (AttributeError, UserError) as error:
            raise UserError(f"cannot save {path}: its layers differ from models.build's") from error
        finally:
            self.network.to(device)
        model_files.save_file(path, contents)

    def split_chunks(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield chunks as long as the dataset's longest clip. Each is treated as a clip; otherwise
        one loud event would raise the 80 dB floor of a whole quiet recording."""
        return audio.split_chunks(blocks, self.clip_frames * HOP_SECONDS, HOP_SECONDS / 2)

    def split_batches(self, segments: np.ndarray) -> tuple[torch.Tensor, ...]:
        x = torch.from_numpy(segments[:, data.select_components(segments.shape[1], self.settings)])
        return x.to(self.network.mean.device).split(BATCH_SIZE)

    def check_sample_rate(self, sample_rate: int) -> None:
        """Warn, once, if `sample_rate` is outside the range of the training files."""
        if self.file_rates and not self.file_rates[0] <= sample_rate <= self.file_rates[1]:
            training_rates = " to ".join(map(str, dict.fromkeys(self.file_rates)))
            log(
                f"warning: a recording is at {sample_rate} Hz and the training files were at"
                f" {training_rates} Hz; that is a change of device, and may cost accuracy"
            )
            self.file_rates = None


def load(path: str | Path, device: str | torch.device | None = None) -> Model:
    """Load a run directory or its model.pt. The default device is a GPU, if one works."""
    path = Path(path, "model.pt") if Path(path).is_dir() else Path(path)
    contents = model_files.load_file(path)
    if "finished" not in contents:
        raise UserError(f"{path} is not a finished model; name a model.pt")
    network = model_files.build_network(contents, path).to(device or devices.select_device(None))
    return Model(network, contents)


def extract_segments(chunk: Block, feature: Feature) -> np.ndarray:
    """Return the chunk as (segments, components, 128, 128)."""
    samples, sample_rate = chunk
    wave = features.resample(features.convert_to_mono(samples), sample_rate, feature.sample_rate)
    return features.prepare_clip(wave, *feature)[0]


def score_chunks(members: list[Model], blocks: Iterable[Block]) -> list[Chunk]:
    chunks = []
    for samples, sample_rate in members[0].split_chunks(blocks):
        members[0].check_sample_rate(sample_rate)
        segments = {}  # models with the same feature share its extraction
        scores = []
        for model in members:
            if model.feature not in segments:
                segments[model.feature] = extract_segments((samples, sample_rate), model.feature)
            batches = model.split_batches(segments[model.feature])
            scores.append(torch.cat([model.network.scores(x) for x in batches]).cpu().numpy())
        chunks.append(Chunk(len(samples) / sample_rate, np.array(scores)))
    return chunks


def score_files(
    members: list[Model], recordings: list[Recording]
) -> Iterator[tuple[str, list[Chunk]]]:
    """Yield each recording's name and chunks. Log unreadable files, and raise at the end."""
    failure_count = 0
    for name, path in show_progress(recordings, "predicting", len(recordings), "file"):
        try:
            with snapshots.ignore_reads():  # recordings are not part of a run's code
                chunks = score_chunks(members, audio.read_blocks(path))
        except (UserError, OSError) as error:
            log(f"error: {error}")
            failure_count += 1
        else:
            yield name, chunks
    if failure_count:
        raise UserError(
            f"{failure_count} of {len(recordings)} recordings are unreadable; see above"
        )


def average_chunks(chunks: list[Chunk]) -> np.ndarray:
    """Return (models, classes) scores, with each chunk weighted by its duration."""
    scores = [list(map(compute_clip_score, chunk.scores)) for chunk in chunks]
    return np.average(scores, axis=0, weights=[chunk.seconds for chunk in chunks])


def average_models(scores: np.ndarray) -> np.ndarray:
    """Return an ensemble's scores: the mean of (models, ...) `scores` (report, section 7)."""
    return scores.mean(axis=0)


def compute_probabilities(scores: np.ndarray) -> np.ndarray:
    """Scale `scores` to sum to 1."""
    scores = np.maximum(scores.astype(np.float64), 1e-300)
    return scores / scores.sum(axis=-1, keepdims=True)


def list_recordings(arguments: list[Path], dcase: bool) -> list[Recording]:
    """Expand directories, and wildcards too, since Windows shells pass them on unchanged."""
    paths = []
    for argument in arguments:
        matches = [] if argument.exists() else sorted(glob.glob(str(argument)))
        paths += [Path(match) for match in matches] or [argument]
    recordings = []
    for path in paths:
        files = audio.list_audio_files(path) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} has no audio files; give WAV, FLAC, OGG or MP3 files")
        for file in files:
            if not dcase:  # "./" keeps the name a valid path, which a spreadsheet will not evaluate
                name = f"./{file}" if tables.is_formula(str(file)) else str(file)
            elif file.parent.resolve().name == "audio":
                name = f"audio/{file.name}"
            else:
                name = file.name if file == path else file.relative_to(path).as_posix()
            recordings.append(Recording(name, file))
    if dcase and len(dict(recordings)) < len(recordings):
        raise UserError("two recordings would have the same name under --dcase; give one directory")
    return recordings


def format_dcase_row(name: str, classes: list[str], scores: np.ndarray) -> list[str]:
    probabilities = compute_probabilities(scores)
    return [name, classes[probabilities.argmax()], *(f"{p:.7g}" for p in probabilities)]


def format_prediction(classes: list[str], scores: np.ndarray) -> list[str]:
    return [classes[scores.argmax()], f"{scores.max():.4f}"]


def format_segment_rows(name: str, classes: list[str], chunks: list[Chunk]) -> list[list[str]]:
    rows = []
    chunk_start = 0.0
    segment_seconds = SEGMENT_FRAMES * HOP_SECONDS
    for chunk in chunks:
        for index, scores in enumerate(average_models(chunk.scores)):
            start = chunk_start + index * segment_seconds
            end = min(start + segment_seconds, chunk_start + chunk.seconds)
            rows.append([name, f"{start:.2f}", f"{end:.2f}", *format_prediction(classes, scores)])
        chunk_start += chunk.seconds
    return rows


def print_rows(rows: list[list[str]], dcase: bool) -> None:
    """Print tab-separated rows. A program reads DCASE's format, so it has the exact names."""
    text = tables.format_csv(rows, "\t", escape_formulas=not dcase)
    tqdm.write(text, sys.stdout, end="", nolock=True)  # above the progress bar


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="files of up to 12 hours, or directories")
    add("--system", action="append", default=[], metavar="ID", help="repeat for an ensemble")
    add("--model", action="append", default=[], type=Path, metavar="FILE", help="likewise")
    add("--dataset", help="whose run --system means (default: device, or the only one)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--segments", action="store_true", help="one row per 1.28 s")
    add("--dcase", action="store_true", help="DCASE's format, with every class's probability")
    parser.add_device_option()
    parser.add_directory_options("runs")
    args = parser.parse_intermixed_args(argv)
    if not args.system and not args.model:
        raise UserError("name a model with --system ID or --model FILE")
    if args.dataset and not args.system:
        raise UserError(f"--dataset={args.dataset} only selects a run of --system; drop it")

    recordings = list_recordings(args.audio, args.dcase)
    device = devices.select_device(args.device)
    selected = [results.resolve_result(system, [args.runs], args.dataset) for system in args.system]
    members = [load(path, device) for path in [*(r.directory for r in selected), *args.model]]
    classes = members[0].classes
    if any(m.classes != classes or m.clip_frames != members[0].clip_frames for m in members):
        raise UserError("these models differ in classes or clip length; use models of one dataset")

    header = ["filename", "scene_label", *(classes if args.dcase else ["score"])]
    if args.segments:
        header[1:1] = ["start", "end"]
    print_rows([header], args.dcase)
    for name, chunks in score_files(members, recordings):
        scores = average_models(average_chunks(chunks))
        if args.segments:
            rows = format_segment_rows(name, classes, chunks)
        elif args.dcase:
            rows = [format_dcase_row(name, classes, scores)]
        else:
            rows = [[name, *format_prediction(classes, scores)]]
        print_rows(rows, args.dcase)


if __name__ == "__main__":
    run_script(main)
