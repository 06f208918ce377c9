"""Build a small multi-device dataset in TAU's layout, from synthetic or from real sounds.

python tools/demo_data.py datasets/synthetic-demo
python tools/demo_data.py datasets/tut-scenes --tut TUT-2017/ --microphones MicIRP/
python tools/demo_data.py datasets/esc10 --esc10 ESC-10/ --microphones MicIRP/
python tools/demo_data.py datasets/tau-airport --airport TAU-2020-MOBILE/audio/
"""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
lazy import soundfile as sf
lazy from scipy import fft, signal
lazy from scipy.io import wavfile

from features import convert_to_mono, resample
from support import audio, cli, clip_tables, tables
from support.utils import UserError, log, run_script, write_atomically

SAMPLE_RATE = 44100
SAMPLE_COUNT = 5 * SAMPLE_RATE
type GeneratedClip = tuple[str, str, np.ndarray]  # scene-city-location-segment-device, split, wave

# Each scene's short event: length in s, first and last pitch in Hz, and the fraction of noise.
SCENES = {
    "forest": (0.12, 2500, 4500, 0.0),
    "harbour": (0.35, 1500, 900, 0.0),
    "kitchen": (0.03, 4000, 4000, 0.8),
    "station": (0.25, 1000, 1000, 0.0),
    "street": (0.30, 400, 500, 0.3),
    "workshop": (0.08, 300, 150, 0.6),
}
CITIES = ("north", "south", "east")
SEEN_DEVICES, UNSEEN_DEVICES = ["a", "b", "c"], ["s1", "s2"]

# The MicIRP responses that simulate devices b to s6, if the directory has them. s4-s6 never train.
SEEN_MICROPHONES, UNSEEN_MICROPHONES = ["b", "c", "s1", "s2", "s3"], ["s4", "s5", "s6"]
DEVICES = SEEN_MICROPHONES + UNSEEN_MICROPHONES
MICROPHONES = (
    "beyer_m260 oktavamd57 coles_4038 sony_c37fet beyerm500stock lomo52a5m shure510c altec_670a"
).split()

TUT_COLUMNS = ["filename", "scene_label", "recording"]  # of meta.txt, which has no header

# The airport subset is the first 1,511 clips of TAU 2020 Mobile, in sorted order.
AIRPORT_CLIP_COUNT = 1511
LAST_AIRPORT_CLIP = "airport-paris-7-336-a.wav"


def apply_gain_curve(wave: np.ndarray, curve_db: np.ndarray) -> np.ndarray:
    """Filter `wave` by `curve_db`, whose points are log-spaced from 50 Hz to 20 kHz."""
    octaves = np.log(np.maximum(fft.rfftfreq(len(wave), 1 / SAMPLE_RATE), 1))
    gain_db = np.interp(octaves, np.linspace(np.log(50), np.log(20000), len(curve_db)), curve_db)
    return fft.irfft(fft.rfft(wave) * 10 ** (gain_db / 20), len(wave))


def generate_event(scene: str, rng: np.random.Generator) -> np.ndarray:
    seconds, first_hz, last_hz, noise = SCENES[scene]
    length = int(seconds * rng.uniform(0.7, 1.4) * SAMPLE_RATE)
    phase = (
        2
        * np.pi
        * np.cumsum(np.linspace(first_hz, last_hz, length))
        / SAMPLE_RATE
        * rng.uniform(0.8, 1.25)
    )
    tone = sum(np.sin(harmonic * phase) / harmonic**2 for harmonic in (1, 2, 3))
    return ((1 - noise) * tone + noise * rng.standard_normal(length)) * np.hanning(length)


def generate_scene(scene: str, background_db: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a steady background plus short events, 30% of which are from a random scene."""
    wave = apply_gain_curve(
        rng.standard_normal(SAMPLE_COUNT), background_db + np.linspace(10, -15, 8)
    )
    wave /= wave.std()
    for _ in range(rng.integers(3, 10)):
        sound = generate_event(scene if rng.random() < 0.7 else str(rng.choice(list(SCENES))), rng)
        start = rng.integers(SAMPLE_COUNT - len(sound))
        wave[start : start + len(sound)] += sound * rng.uniform(1, 4)
    return wave * 0.002


def generate_synthetic_clips() -> Iterator[GeneratedClip]:
    """Yield, per scene, ten training locations on seen devices and five test ones on all."""
    rng = np.random.default_rng(0)
    devices = {name: rng.normal(0, 3, 8) for name in SEEN_DEVICES}
    devices |= {name: rng.normal(0, 8, 8) for name in UNSEEN_DEVICES}
    for index, scene in enumerate(SCENES):
        scene_db = rng.normal(0, 4, 8)
        for location in range(15):
            background = scene_db + rng.normal(0, 2, 8)
            is_train = location < 10
            for segment in range(4 if is_train else 2):
                wave = generate_scene(scene, background, rng)
                for device in [SEEN_DEVICES[(location + segment) % 3]] if is_train else devices:
                    name = (
                        f"{scene}-{CITIES[location % 3]}-{15 * index + location}-{segment}-{device}"
                    )
                    yield (
                        name,
                        "train" if is_train else "test",
                        apply_gain_curve(wave, devices[device]),
                    )


def read_wave(path: Path) -> np.ndarray:
    samples, sample_rate = audio.read_file(path, audio.MAX_CLIP_MINUTES)
    return resample(convert_to_mono(samples), sample_rate, SAMPLE_RATE).astype(np.float64)


def load_responses(microphones: Path) -> dict[str, np.ndarray]:
    """Return each device's impulse response. Device a is the recording as it is."""

    def get_rank(path: Path) -> int:
        name = path.stem.lower().removeprefix("ir_")
        return MICROPHONES.index(name) if name in MICROPHONES else len(MICROPHONES)

    paths = sorted(audio.list_audio_files(microphones), key=get_rank)
    if len(paths) < len(DEVICES):
        raise UserError(
            f"{microphones} has {len(paths)} impulse responses; {len(DEVICES)} are needed"
        )
    paths_by_device = dict(zip(DEVICES, paths, strict=False))
    log(", ".join(f"{device}: {path.stem}" for device, path in paths_by_device.items()))
    responses = {device: read_wave(path) for device, path in paths_by_device.items()}
    return {"a": np.ones(1)} | responses


def get_seen_devices(clip_index: int) -> list[str]:
    """Return device a and one seen microphone, which changes from clip to clip."""
    return ["a", SEEN_MICROPHONES[clip_index % len(SEEN_MICROPHONES)]]


def apply_response(wave: np.ndarray, response: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(wave, response)[: len(wave)]


def format_label(text: str) -> str:
    return re.sub(r"\W+", "_", text).lower()


def generate_tut_clips(root: Path, microphones: Path) -> Iterator[GeneratedClip]:
    """Yield the clips of TUT Acoustic Scenes 2017 that exist. Every third recording of a scene is
    in the test split, and has the unseen microphones too."""
    responses = load_responses(microphones)
    rows = clip_tables.read_clip_table(root / "meta.txt", root, TUT_COLUMNS)
    clips = sorted(
        (row["filename"], format_label(row["scene_label"]), row["recording"])
        for row in rows
        if (root / row["filename"]).is_file()
    )
    if not clips:
        raise UserError(f"none of the clips in {root / 'meta.txt'} exists; check --tut")
    log(f"{root} has {len(clips)} clips")
    test_recordings = set()
    for scene in {scene for _, scene, _ in clips}:
        recordings = sorted({recording for _, other, recording in clips if other == scene})
        test_recordings.update(recordings[2::3])
    for index, (name, scene, recording) in enumerate(clips):
        wave = read_wave(root / name)
        split = "test" if recording in test_recordings else "train"
        for device in get_seen_devices(index) + (UNSEEN_MICROPHONES if split == "test" else []):
            filtered = apply_response(wave, responses[device])
            yield f"{scene}-tut-{recording}-{index}-{device}", split, filtered


def generate_esc10_clips(sounds: Path, microphones: Path) -> Iterator[GeneratedClip]:
    """Yield folds 1-3 for training, on device a and one seen microphone, and 4-5 on all nine."""
    responses = load_responses(microphones)
    clips = []
    for path in audio.list_audio_files(sounds):
        if re.fullmatch(r"[1-5]-\d+-[A-Z]", path.stem):
            clips.append((format_label(path.parent.name.lstrip("0123456789 -")), path))
    if not clips:
        raise UserError(
            f"{sounds} has no files like '001 - Dog bark/1-100032-A.ogg'; check --esc10"
        )
    for index, (label, path) in enumerate(sorted(clips)):
        fold, origin, _ = path.stem.split("-")
        wave = np.resize(read_wave(path), SAMPLE_COUNT) / 16  # headroom for the microphones' gain
        split = "train" if fold in "123" else "test"
        for device in get_seen_devices(index) if split == "train" else responses:
            filtered = apply_response(wave, responses[device])
            yield f"{label}-freesound-{origin}-{index}-{device}", split, filtered


def generate_airport_clips(audio_directory: Path) -> Iterator[GeneratedClip]:
    """Yield TAU clips with the location as the class. A 10 s moment that s4, s5 or s6 recorded is
    in the test split on all its devices. The moment takes the location's field in the new name."""
    paths = sorted(audio_directory.glob("airport-*-*-*-*.wav"))
    paths = [path for path in paths if path.name <= LAST_AIRPORT_CLIP]
    if not paths:
        raise UserError(f"--airport={audio_directory} has no airport-*.wav of TAU 2020 Mobile")
    if len(paths) != AIRPORT_CLIP_COUNT:
        log(
            f"warning: {audio_directory} has {len(paths)} of the {AIRPORT_CLIP_COUNT} clips; with"
            " clips missing, the results will differ from docs/results.md"
        )
    test_moments = {path.stem[:-3] for path in paths if path.stem.endswith(("-s4", "-s5", "-s6"))}
    for path in paths:
        _, city, location, segment, device = path.stem.split("-")
        split = "test" if path.stem.removesuffix(f"-{device}") in test_moments else "train"
        yield f"{city}_{location}-{city}-{location}_{segment}-0-{device}", split, read_wave(path)


def encode_wave(wave: np.ndarray, is_float: bool) -> bytes:
    buffer = io.BytesIO()  # libsndfile would hide a full disk behind its own error
    if is_float:  # libsndfile would add a timestamp, and so change the dataset's digest
        wavfile.write(buffer, SAMPLE_RATE, wave.astype(np.float32))
    else:
        sf.write(buffer, wave.clip(-1, 1), SAMPLE_RATE, "PCM_24", format="WAV")
    return buffer.getvalue()


def write_dataset(root: Path, clips: Iterable[GeneratedClip], is_float: bool = False) -> None:
    """Write the clips, then their tables. A directory that has the tables is left unchanged."""
    paths = {"train": root / "evaluation_setup/fold1_train.csv"}
    paths["test"] = root / "evaluation_setup/fold1_evaluate.csv"
    if paths["test"].exists():
        return log(f"{root} already holds a dataset")
    (root / "audio").mkdir(parents=True, exist_ok=True)
    rows = {split: [["filename", "scene_label"]] for split in paths}
    log(f"writing {root}")
    for name, split, wave in clips:
        (root / "audio" / f"{name}.wav").write_bytes(encode_wave(wave, is_float))
        rows[split].append([f"audio/{name}.wav", name.split("-")[0]])
    for split, path in paths.items():
        write_atomically(path, tables.format_csv(rows[split], "\t").encode())


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("out", type=Path, help="the directory to create")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tut", type=Path, metavar="DIR", help="TUT Acoustic Scenes 2017, with its meta.txt")
    add("--esc10", type=Path, metavar="DIR", help="ESC-10, a directory per class")
    add("--airport", type=Path, metavar="DIR", help="TAU 2020 Mobile's audio/")
    parser.add_argument("--microphones", type=Path, metavar="DIR", help="impulse responses")
    args = parser.parse_args(argv)
    if bool(args.tut or args.esc10) != bool(args.microphones):
        raise UserError("--microphones goes with --tut or --esc10; give both or neither")
    if args.tut:
        clips = generate_tut_clips(args.tut, args.microphones)
    elif args.esc10:
        clips = generate_esc10_clips(args.esc10, args.microphones)
    elif args.airport:
        clips = generate_airport_clips(args.airport)
    else:
        clips = generate_synthetic_clips()
    # TUT's recordings are too quiet to be scaled down, so floats give the microphones headroom.
    write_dataset(args.out, clips, is_float=bool(args.tut))


if __name__ == "__main__":
    run_script(main)
