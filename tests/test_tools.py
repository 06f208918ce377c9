from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile as sf
from conftest import SAMPLE_RATE, fit, list_clips, make_wave, read_fold, run
from demo_data import generate_synthetic_clips, write_dataset
from numpy.testing import assert_allclose, assert_array_equal
from paper_figures import compute_mapping_coefficients

import features


def test_mapping_recovers_a_known_filter_in_s_long():
    taps, wave = [0.5, 0.25], np.random.default_rng(0).normal(0, 0.1, 5 * SAMPLE_RATE)
    sf.write("x-a.wav", wave, SAMPLE_RATE, "FLOAT")
    sf.write("x-b.wav", scipy.signal.lfilter(taps, 1, wave), SAMPLE_RATE, "FLOAT")
    total, s_long, *others = compute_mapping_coefficients(Path(), "a")["b"]
    centres = features.wavelet_bank().toarray().argmax(axis=1) * 2 * np.pi / 2048
    expected = -20 * np.log10(np.abs(scipy.signal.freqz(taps, worN=centres)[1]))
    assert_allclose([total, s_long], [expected, expected], atol=0.1)
    assert_allclose(others, 0, atol=0.1)


@pytest.mark.parametrize(
    "command",
    [
        "decomposition",
        "losses",
        "wavelets",
        "mapping .",
        "curves 1 34",
        "confusion 34",
        "robustness",
    ],
)
def test_each_figure_is_drawn(trained, command):
    image = pytest.importorskip("matplotlib.image")
    for device in "ab":
        sf.write(f"x-{device}.wav", make_wave("low", ord(device)), SAMPLE_RATE)
    run("tools/figures.py", *command.split())
    assert image.imread(f"figures/{command.split()[0]}.png").std() > 0.05


def test_missing_matplotlib_names_the_install_command():
    setup = "import sys; sys.modules['matplotlib'] = None"
    run("tools/figures.py", "losses", setup=setup, error="pip install matplotlib")


def test_synthetic_data_is_repeatable_and_holds_out_locations_and_devices():
    first, second = (next(generate_synthetic_clips())[2] for _ in range(2))
    assert_array_equal(first, second)
    write_dataset(Path("demo"), islice(generate_synthetic_clips(), 50))
    train, test = (
        [path.stem.split("-") for path in list_clips("demo", split)] for split in ("train", "test")
    )
    assert {fields[4] for fields in test} - {fields[4] for fields in train} == {"s1", "s2"}
    assert not {fields[2] for fields in test} & {fields[2] for fields in train}  # locations


def test_esc10_in_its_original_layout():
    Path("mics").mkdir()
    for index in range(9):
        sf.write(f"mics/IR_{index}.wav", [0.5, 0], SAMPLE_RATE)
    (directory := Path("ESC-10/001 - Dog bark")).mkdir(parents=True)
    for fold in 3, 4:
        sf.write(directory / f"{fold}-{fold}00-A.ogg", make_wave("low", fold), SAMPLE_RATE)
    run("tools/demo_data.py", "out", "--esc10=ESC-10", "--microphones=mics")
    assert {row[1] for row in read_fold("out")} == {"dog_bark"}
    assert len(list_clips("out", "test")) == 9
    paths = list_clips("out", "train")
    assert [path.stem for path in paths] == [
        f"dog_bark-freesound-300-0-{device}" for device in "ab"
    ]
    assert_allclose(sf.read(paths[1])[0], sf.read(paths[0])[0] / 2, atol=1e-6)


def test_airport_subset_classifies_locations_and_holds_out_moments():
    Path("tau").mkdir()
    names = """lisbon-1-10-a lisbon-1-10-b lisbon-1-11-a lisbon-1-11-s4 lyon-2-20-a lyon-2-20-s1
        lyon-2-21-b lyon-2-21-s5 lyon-2-22-s6 paris-7-336-a paris-7-336-s4 prague-9-90-a""".split()
    for seed, name in enumerate(names):
        sf.write(f"tau/airport-{name}.wav", make_wave("low", seed, 0.1), SAMPLE_RATE)
    sf.write("tau/bus-lisbon-3-30-a.wav", make_wave("low", 99, 0.1), SAMPLE_RATE)
    stderr = run("tools/demo_data.py", "out", "--airport", "tau").stderr
    assert "warning" in stderr and "10" in stderr and "1511" in stderr
    assert [(Path(name).stem, label, split) for name, label, split in read_fold("out")] == [
        ("lisbon_1-lisbon-1_10-0-a", "lisbon_1", "train"),
        ("lisbon_1-lisbon-1_10-0-b", "lisbon_1", "train"),
        ("lyon_2-lyon-2_20-0-a", "lyon_2", "train"),
        ("lyon_2-lyon-2_20-0-s1", "lyon_2", "train"),
        ("paris_7-paris-7_336-0-a", "paris_7", "train"),  # the last name that is used
        ("lisbon_1-lisbon-1_11-0-a", "lisbon_1", "test"),
        ("lisbon_1-lisbon-1_11-0-s4", "lisbon_1", "test"),
        ("lyon_2-lyon-2_21-0-b", "lyon_2", "test"),
        ("lyon_2-lyon-2_21-0-s5", "lyon_2", "test"),
        ("lyon_2-lyon-2_22-0-s6", "lyon_2", "test"),
    ]
    original = sf.read("tau/airport-lisbon-1-10-a.wav")[0]
    assert_allclose(sf.read(list_clips("out", "train")[0])[0], original, atol=1e-6)
    assert "Unseen device" in fit("1", dataset="out").stdout
    run("tools/demo_data.py", "none", "--airport=out", error="--airport")


def test_figure_ignores_a_notebook_backend(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    run("tools/figures.py", "wavelets")
    assert Path("figures/wavelets.png").exists()


def test_robustness_draws_the_variants_of_a_system_in_one_panel(trained):
    pytest.importorskip("matplotlib")
    fit("34", "--epochs=20", "--alpha=0.5")
    setup = """
from matplotlib.figure import Figure
def print_labels(figure, *arguments, **keywords):
    print([[label.get_text() for label in ax.texts] for ax in figure.axes])
Figure.savefig = print_labels
"""
    stdout = run("tools/figures.py", "robustness", setup=setup).stdout
    assert stdout.strip() == "[['1', '25', '34', '34 alpha=0.5']]"


def test_tut_tests_every_third_recording_and_keeps_the_level():
    Path("mics").mkdir()
    for index in range(8):
        sf.write(f"mics/IR_{index}.wav", [400.0, 0], SAMPLE_RATE, "FLOAT")
    Path("tut/audio").mkdir(parents=True)
    scenes = dict.fromkeys(["a1", "a2", "a3", "a4"], "cafe/restaurant")
    scenes |= dict.fromkeys(["b1", "b2", "b3"], "bus")
    lines = ["audio/a0_0_10.wav\tcafe/restaurant\ta0"]  # a clip that is absent
    for seed, (recording, scene) in enumerate(scenes.items()):
        sf.write(f"tut/audio/{recording}_0_10.wav", make_wave("low", seed, 0.1), SAMPLE_RATE)
        lines.insert(0, f"audio/{recording}_0_10.wav\t{scene}\t{recording}")
    Path("tut/meta.txt").write_text("\n".join(lines) + "\n")
    run("tools/demo_data.py", "out", "--tut=tut", "--microphones=mics")
    assert [path.stem for path in list_clips("out", "test")] == [
        *(f"bus-tut-b3-6-{device}" for device in "a c s4 s5 s6".split()),
        *(f"cafe_restaurant-tut-a3-2-{device}" for device in "a s1 s4 s5 s6".split()),
    ]
    assert len(list_clips("out", "train")) == 10
    original = sf.read("tut/audio/a1_0_10.wav")[0]
    for device, gain in ("a", 1), ("b", 400):  # the second exceeds the range of integer samples
        path = Path(f"out/audio/cafe_restaurant-tut-a1-0-{device}.wav")
        assert_allclose(sf.read(path)[0], gain * original, atol=1e-5)
        assert b"PEAK" not in path.read_bytes()[:100]  # that chunk holds a timestamp
    run("tools/demo_data.py", "none", "--tut=tut", error="--microphones")
