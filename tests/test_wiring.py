"""Compare training, from audio files to clip scores, with an independent implementation."""

import math
from dataclasses import asdict

import numpy as np
import peers
import pytest
import soundfile as sf
import torch
from conftest import (
    CITY_DIRECTORY,
    SAMPLE_RATE,
    find_run,
    fit,
    make_city,
    make_tau,
    read_arrays,
    read_record,
    read_scores,
    read_weights,
)
from numpy.testing import assert_allclose
from scipy import ndimage, signal

import data
import features
from data import Clip
from systems import SYSTEMS

EPOCHS, BATCH_SIZE, LR = 5, 10, 1e-4


def median(s, size):
    return np.array([ndimage.median_filter(row, size, mode="reflect") for row in s])


def mel(power):
    return features.log_mel(power, SAMPLE_RATE)


def split_two_way(power, size):
    return [median(mel(power), size), mel(power) - median(mel(power), size)]


def split_three_way(power):
    s = features.scalogram(power)
    medium, s_long = median(s, 11), median(median(s, 11), 201)
    return [s_long, medium - s_long, s - medium]


def split_harmonic(power, size):
    along_time, along_frequency = median(power, size), median(power.T, size).T
    return [
        mel(power * part / (along_time + along_frequency)) for part in (along_time, along_frequency)
    ]


def compute_difference(power):
    s = np.pad(features.scalogram(power), [(0, 0), (1, 1)], "edge")
    return [s[:, 2:] - s[:, :-2]]


def bce_loss(p, y):
    return -(y * p.log() + (1 - y) * (1 - p).log()).mean()


def make_rce_loss(alpha):
    return lambda p, y: (1 - alpha) * bce_loss(p, y) - alpha * bce_loss(p, 1 - y)


def defocus_loss(p, y):
    return -(y * p.exp() * p.log() + (1 - y) * (1 - p).exp() * (1 - p).log()).mean()


RECIPES = {
    "1": dict(feature=lambda power: [mel(power)]),
    "3": dict(feature=lambda power: split_two_way(power, 31)),
    "10": dict(feature=lambda power: [mel(power) - mel(power).mean(axis=1, keepdims=True)]),
    "11": dict(feature=lambda power: split_harmonic(power, 31)[1:]),
    "14": dict(feature=lambda power: split_harmonic(power, 31), auxiliary=defocus_loss),
    "25": dict(feature=lambda power: split_two_way(power, 201)[1:]),
    "31": dict(feature=lambda power: split_two_way(power, 201), auxiliary=make_rce_loss(0.5)),
    "A": dict(feature=compute_difference, decay=1.5e-3),
    "D": dict(feature=split_three_way, decay=1.5e-3, mask=True),
    "E": dict(feature=split_three_way, decay=1.5e-3, auxiliary=make_rce_loss(1)),
    "X2": dict(feature=lambda power: split_two_way(power, 201), mixstyle=True),
    "X3": dict(feature=lambda power: split_two_way(power, 201), mixstyle=True, x3=True),
}


def load_clips(root, split, feature):
    lines = sorted((root / f"evaluation_setup/fold1_{split}.csv").read_text().splitlines()[1:])
    waves = [sf.read(root / line.split()[0], dtype="float32")[0] for line in lines]
    clip_features = [
        np.array(feature(features.power_spectrogram(wave, SAMPLE_RATE))) for wave in waves
    ]
    return clip_features, [["high", "low"].index(line.split()[1]) for line in lines]


def generate_batches(x, y, seed, epoch, mixstyle):
    """Yield mixed batches. The order of the random draws must be the same in every release."""
    rng, steps = np.random.default_rng([seed, epoch]), len(x) // BATCH_SIZE
    rows = rng.permutation(len(x))[: steps * BATCH_SIZE].reshape(steps, BATCH_SIZE)
    partners = rng.random((steps, 2, BATCH_SIZE)).argsort()
    styled, styles = rng.random(steps) < 0.8, rng.beta(0.4, 0.4, (steps, BATCH_SIZE))
    mixes = rng.random((steps, BATCH_SIZE))
    for i in range(steps):
        inputs, targets, (mixed, restyled) = x[rows[i]], y[rows[i]], partners[i]
        if mixstyle and styled[i]:
            w = torch.tensor(styles[i]).float().view(-1, 1, 1, 1)
            m, s = inputs.mean(3, True), inputs.std(3, keepdim=True) + 1e-6
            inputs = (inputs - m) / s * torch.lerp(s[restyled], s, w) + torch.lerp(
                m[restyled], m, w
            )
        w = torch.tensor(mixes[i]).float().view(-1, 1)
        yield (
            torch.lerp(inputs[mixed], inputs, w[..., None, None]),
            torch.lerp(targets[mixed], targets, w),
        )


def train_reference(
    root, seed, feature, auxiliary=None, decay=1e-4, mask=False, mixstyle=False, x3=False
):
    """Return each epoch's two losses, and the test clips' scores."""
    (training, labels), (test, _) = (
        load_clips(root, "train", feature),
        load_clips(root, "evaluate", feature),
    )
    frames = np.concatenate(training, axis=-1)
    mean = frames.mean(axis=-1, keepdims=True, dtype=np.float64)
    max_deviation = np.abs(frames - mean).max(axis=-1, keepdims=True)
    max_deviation[max_deviation < 1e-9] = np.inf
    if mask:
        max_deviation[0, [*range(15), *range(92, 128)]] = np.inf

    def make_segments(clip):  # 150 frames, and then the first 106 again
        wrapped = np.concatenate([clip, clip[..., :106]], axis=-1).astype(np.float16)
        return torch.tensor(
            np.array(np.split((wrapped - mean) / max_deviation, 2, axis=-1))
        ).float()

    x = torch.cat([make_segments(clip) for clip in training])
    y = torch.eye(2)[labels].repeat_interleave(2, dim=0)
    torch.manual_seed(seed)
    model = peers.TableOne(x.shape[1], bool(auxiliary), 6, 32, classes=2, time_pool=x3)
    optimizer, losses = torch.optim.Adam(model.parameters(), weight_decay=decay), []
    cosine = [(n + 1) / 5 for n in range(5)]  # ten steps, so five warm up
    cosine += [(1 + math.cos(math.pi * n / 5)) / 2 for n in range(5)]
    for epoch in range(EPOCHS):
        for inputs, targets in generate_batches(x, y, seed, epoch, mixstyle):
            optimizer.param_groups[0]["lr"] = LR * (
                3 * cosine.pop(0) if x3 else 0.5 ** (epoch // 4)
            )
            logits, aux_logits = model(inputs)
            main = bce_loss(logits.sigmoid(), targets)
            aux = auxiliary(aux_logits.sigmoid(), targets) if auxiliary else 0 * main
            optimizer.zero_grad()
            (main + aux).backward()
            optimizer.step()
            losses.append([main.item(), aux.item()])
    settling = [
        inputs for epoch in range(2) for inputs, _ in generate_batches(x, y, seed, epoch, mixstyle)
    ]
    torch.optim.swa_utils.update_bn(settling, model)
    scores = [model.eval()(make_segments(clip))[0].sigmoid().mean(dim=0).tolist() for clip in test]
    return np.reshape(losses, (EPOCHS, -1, 2)).mean(axis=1), scores


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_tau(tmp_path_factory.mktemp("wiring") / "toy", 11, seconds=1.5)


@pytest.mark.parametrize("system", RECIPES)
def test_run_equals_the_reference_implementation(root, system):
    seed = [0, 7][list(RECIPES).index(system) % 2]
    options = f"--width=0.125 --epochs={EPOCHS} --batch-size={BATCH_SIZE} --lr={LR} --seed={seed}"
    fit(system, *options.split(), "--precision=fp32", dataset=root)
    losses, scores = train_reference(root, seed, **RECIPES[system])
    history = read_record(find_run(system))["history"]
    assert_allclose([[entry["loss"], entry["aux_loss"]] for entry in history], losses, atol=2e-3)
    # Adam magnifies rounding: a millionth more power moves the reference's own scores by 5e-3.
    assert_allclose(read_scores(find_run(system)), scores, atol=1e-2)


def convert_mel_to_hz(mel):
    return np.where(mel < 15, mel * 200 / 3, 1000 * 6.4 ** ((mel - 15) / 27))


def log_mel_at_48_khz(path):
    """Compute the log-mel spectrogram without features.py."""
    wave, sample_rate = sf.read(path)
    frames = np.pad(wave, 600, "reflect")[480 * np.arange(1000)[:, None] + np.arange(1200)]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hamming", 1200), 2048)) ** 2
    corners = convert_mel_to_hz(np.linspace(0.3, 15 + 27 * math.log(24, 6.4), 130))[:, None]
    low, centre, high, hz = (
        corners[:-2],
        corners[1:-1],
        corners[2:],
        np.arange(1025) * sample_rate / 2048,
    )
    triangles = np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre)).clip(0)
    level = 10 * np.log10(triangles * 2 / (high - low) @ power.T)
    return level.clip(level.max() - 80)


def test_city_trains_at_48_khz_on_its_own_split():
    make_city()
    fit("1", dataset="city")
    trained = [path for n in (2, 4, 12, 14) for path in CITY_DIRECTORY.glob(f"audio/*-lyon-{n}-*")]
    expected = np.mean([log_mel_at_48_khz(path) for path in trained], axis=(0, 2))
    assert_allclose(read_weights(find_run("1"))["mean"][0, :, 0], expected, atol=0.01)
    arrays, dataset = read_arrays(find_run("1")), read_record(find_run("1"))["dataset"]
    assert arrays["seen"].tolist() == [city == "lyon" for city in arrays["city"]]
    assert arrays["seen"].sum() == 4 and len(arrays["seen"]) == 8
    assert (dataset["rate"], dataset["shift"], dataset["official"]) == (48000, "city", False)


ROWS = """
1 logmel 0       2 sdbd 11        3 sdbd 31       4 sdbd 101      5 sdbd 201
6 hpss 11        7 hpss 31        8 hpss 101      9 hpss 201      10 lsmn 0
11 hpss 31 dlds          12 hpss 101 dlds          13 hpss 201 dlds
14 hpss 31 defocus 1     15 hpss 101 defocus 1     16 hpss 201 defocus 1
17 hpss 31 rce 0.5       18 hpss 101 rce 0.5       19 hpss 201 rce 0.5
20 hpss 31 rce 1         21 hpss 101 rce 1         22 hpss 201 rce 1
23 sdbd 31 dlds          24 sdbd 101 dlds          25 sdbd 201 dlds
26 sdbd 31 defocus 1     27 sdbd 101 defocus 1     28 sdbd 201 defocus 1
29 sdbd 31 rce 0.5       30 sdbd 101 rce 0.5       31 sdbd 201 rce 0.5
32 sdbd 31 rce 1         33 sdbd 101 rce 1         34 sdbd 201 rce 1
R scalogram 0            A scalogram_diff 0        B scalogram_sdbd 201
C scalogram_sdbd 201 dlds     D scalogram_sdbd 201 mask_long     E scalogram_sdbd 201 rce 1
X1 logmel 0 mixstyle     X2 sdbd 201 mixstyle      X3 sdbd 201 mixstyle time_pool cosine
"""


def test_systems_match_the_papers():
    rows = [row.split() for row in ROWS.replace("\n", "  ").split("  ") if row.strip()]
    assert len(rows) == 43
    for system, feature, size, *rest in rows:
        expected = dict(feature=feature, size=int(size), aux_loss="none", batch_size=100, epochs=40)
        expected |= dict(lr=1e-4, width=1, weight_decay=1.5e-3 if system in "RABCDE" else 1e-4)
        for switch in (
            "dlds",
            "mask_long",
            "mixstyle",
            "time_pool",
            "cosine",
            "all_clips",
            "validate",
        ):
            expected[switch] = switch in rest
        if rest and rest[0] in ("defocus", "rce"):
            expected |= dict(aux_loss=rest[0], alpha=float(rest[1]))
        assert expected.items() <= asdict(SYSTEMS[system]).items(), system


def test_city_split_matches_the_paper():
    cities = "barcelona helsinki lisbon london lyon milan paris prague stockholm vienna".split()
    cities_by_splits = {}
    for city in cities:
        pair = [Clip(city + n, "bus", "test", "a", city, f"{city}-{n}") for n in "12"]
        cities_by_splits.setdefault(
            " ".join(clip.split for clip in data.split_by_city(pair)), []
        ).append(city)
    assert cities_by_splits == {
        "train train": ["prague", "stockholm", "vienna"],
        "train test": ["london", "lyon", "milan", "paris"],
        "test test": ["barcelona", "helsinki", "lisbon"],
    }
