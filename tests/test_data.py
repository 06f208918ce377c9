import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
from conftest import (
    AS_TRAINED,
    DEVICE_DIRECTORY,
    SAMPLE_RATE,
    find_run,
    fit,
    is_reused,
    make_tau,
    make_wave,
    posix,
    read_arrays,
    read_fold,
    read_record,
    read_table,
    sweep,
    write_clip_table,
)
from numpy.testing import assert_array_equal

import data
from data import Clip, mark_seen, select_split
from support.cli import Options
from support.datasets import load_dataset
from systems import Settings

CLIP = "audio/high-lyon-0-0-a.wav"


def rewrite(path, transform):
    path.write_bytes(transform(path.read_text()).encode())


@pytest.fixture
def fit_dataset():
    """A function that trains for one epoch, and returns the run's dataset record and arrays."""

    def fit_and_read(dataset="toy", *options):
        shutil.rmtree("runs", ignore_errors=True)
        fit("1", "--epochs=1", *options, dataset=dataset)
        return read_record(find_run("1"))["dataset"], read_arrays(find_run("1"))

    return fit_and_read


def test_city_split_alternates_the_sorted_locations_of_each_scene():
    clips = []
    bus_locations = ["bus-vienna-1", "bus-lisbon-2", "bus-paris-5", "bus-lyon-9", "bus-lyon-10"]
    for name in [*bus_locations, "park-milan-7", "park-paris-8"]:
        scene, city, number = name.split("-")
        clips += [Clip(f"{name}-{n}", scene, "test", "a", city, f"{city}-{number}") for n in (0, 1)]
    train, test = (select_split(data.split_by_city(clips), split) for split in ("train", "test"))
    assert {clip.location for clip in train} == {"vienna-1", "lyon-10", "paris-5", "milan-7"}
    assert {clip.location for clip in test} == {"lisbon-2", "lyon-9", "paris-8"}


TABLE_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "commas": lambda text: text.replace("\t", ", "),
    "semicolons": lambda text: text.replace("\t", ";").replace("\n", ";;\n;;\n"),
    "quotes": lambda text: '"' + text.strip().replace("\t", '","').replace("\n", '"\n"') + '"',
    "title": lambda text: "My clips, by filename\n\n" + text,
    "header case": lambda text: text.replace("filename\tscene_label", "File Name\tScene Label"),
    "upper case": str.upper,
    "column order": lambda text: "\n".join(
        "\t".join(row.split("\t")[::-1]) for row in text.split("\n")
    ),
    "row order": lambda text: "\n".join(text.split("\n")[:1] + text.split("\n")[:0:-1]),
    "multi-line cell": lambda text: text.replace("label", "label\tnotes").replace(
        "\tlow", '\tlow\t"windy,\nthen calm"'
    ),
    "quote inside a cell": lambda text: text.replace("label", "label\tnotes").replace(
        "\tlow", '\tlow\t5" from the wall', 1
    ),
    "backslashes": lambda text: text.replace("audio/", ".\\audio\\"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_clip_table_variant_gives_the_same_dataset(toy, variant):
    expected = load_dataset("toy", Settings(), Options()).digest
    rewrite(Path("toy/evaluation_setup/fold1_train.csv"), TABLE_VARIANTS[variant])
    assert load_dataset("toy", Settings(), Options()).digest == expected


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: sf.write(path, np.zeros(601 * 100), 100),
    ],
    ids=["missing", "truncated", "over 10 minutes"],
)
def test_bad_clip_is_named(trained, damage):
    fit("1", "--prepare")  # the manifest must not hide later damage
    damage(Path("toy", CLIP))
    fit("1", error=Path(CLIP).name)


def test_all_unreadable_clips_are_named_with_advice_that_works():
    write_clips(Path("toy"), CLASS_DIRECTORY_ROWS)
    paths = [Path("toy/train/dog/phone.m4a"), Path("toy/test/dog/video.mp4")]
    for path in paths:
        path.write_bytes(b"\0\0\0\x18ftypM4A ")
    fit(error=r"2 of 8 clips.*move the original out.*ffmpeg.*phone\.m4a.*ffmpeg.*video\.mp4")
    for seed, path in enumerate(paths, 100):
        sf.write(f"{path}.wav", make_wave("low", seed), SAMPLE_RATE)
        path.rename(path.name)
    assert len(load_dataset("toy", Settings(), Options()).clips) == 8


@pytest.mark.parametrize(
    "transform, error",
    [
        (lambda text: text + f"{CLIP}\thigh\n", "high-lyon-0-0-a"),
        (lambda text: text + text.splitlines()[1], "high-lyon-1000-0-a"),
        (lambda text: text.splitlines()[0], r"toy\b.*\btest\b|\btest\b.*toy\b"),
        (lambda text: text.replace("\tlow", "\tmiddle"), "middle"),
        (lambda text: text.replace("\tlow", "", 1), r"fold1_evaluate.csv.*\b3\b.*scene_label"),
        (lambda text: text.replace("\tlow", "\tlow\tish", 1), r"fold1_evaluate.csv.*\b3\b"),
        (lambda text: text.replace("1000-0-a", "0-1-a"), "lyon-0(?!-)"),
        (lambda text: text.replace("\tlow", '\t"low', 1), r"fold1_evaluate.csv.*\b3\b"),
        (lambda text: text.replace("scene_label", "x"), "fold1_evaluate.csv.*scene_label"),
    ],
)
def test_bad_clip_table_is_refused(toy, transform, error):
    shutil.copy(toy / "audio/high-lyon-1000-0-a.wav", toy / "audio/high-lyon-0-1-a.wav")
    rewrite(toy / "evaluation_setup/fold1_evaluate.csv", transform)
    fit(error=error)


def test_copy_of_a_training_clip_cannot_be_a_test_clip(toy):
    shutil.copy(toy / CLIP, toy / "audio/high-lyon-1000-0-a.wav")
    fit(error="high-lyon-1000-0-a")


@pytest.mark.parametrize("seconds, sample_rate, error", [(1, 44100, "2022"), (10, 48000, "48000")])
def test_another_tau_release_is_refused_as_device(seconds, sample_rate, error):
    make_tau(DEVICE_DIRECTORY, 2, seconds, sample_rate)
    fit(dataset="device", error=error)


def make_class_directories(root):
    """Write mixed formats, sample rates and lengths, silence in both splits, and macOS metadata."""
    formats = [("wav", 44100, 0.3), ("FLAC", 16000, 2.7), ("ogg", 48000, 1.0), ("mp3", 22050, 1.5)]
    for seed, split in enumerate(["Train", "test"]):
        for class_name, band in ("=1+1", "low"), ("café a_b & c", "high"):
            (directory := root / split / class_name).mkdir(parents=True)
            for suffix, sample_rate, seconds in formats:
                wave = make_wave(band, seed, seconds, sample_rate)
                sf.write(directory / f"take 1.{suffix}", wave, sample_rate)
            sf.write(directory / "silence.wav", np.zeros(999), SAMPLE_RATE)
            (directory / "._take 1.wav").write_text("metadata")
        (root / split / "__MACOSX").mkdir()
        (root / split / "__MACOSX/x.wav").write_text("metadata")
        (root / split / ".DS_Store").write_text("metadata")
    return root


def test_class_directories_train_and_show_only_the_overall_accuracy():
    root = make_class_directories(Path("mes données"))
    assert "10 training clips, 10 test clips, 2 classes" in fit("1", dataset=root).stderr
    (row,) = read_table("--system=1")
    assert row["seen"] == row["unseen"] == "" and 0 <= float(row["overall"]) <= 100
    assert {"class:=1+1", "class:café a_b & c"} <= row.keys()
    (root / "Train").rename(root / "train")
    assert is_reused("1", dataset=root)


def test_clip_table_with_domains(toy, fit_dataset):
    rows = read_fold(toy)
    shutil.rmtree(toy / "evaluation_setup")
    lines = ["Split;Domain;filename;scene_label"]
    for name, label, split in rows:
        lines.append(f"{split.title()};{'Theirs' if 's4' in name else 'MINE'};{name};{label}")
    (toy / "My list.csv").write_text("\n".join(lines))
    (toy / "predictions.csv").write_text("filename,scene_label\n")
    dataset, arrays = fit_dataset()
    assert dataset["shift"] == "domain" and dataset["domains"] == ["mine"]
    assert [*arrays["train_name"], *arrays["name"]] == [row[0] for row in rows]
    assert arrays["domain"].tolist() == ["mine", "mine", "theirs", "theirs"] * 2
    rewrite(toy / "My list.csv", lambda text: text.replace("Test", "later"))
    fit(error="later")


def test_no_split_is_invented(toy):
    fit(dataset="toy/audio", error="audio.*split")


def test_clip_table_beside_class_directories_is_used_or_refused(fit_dataset):
    rows = write_clips(Path("toy"), CLASS_DIRECTORY_ROWS)
    write_clip_table("toy/list.csv", [(*rows[0][:2], "val"), *rows[1:5]], "filename,label,split")
    _, arrays = fit_dataset()
    assert sorted(arrays["train_name"]) == sorted(row[0] for row in rows[1:4])
    assert arrays["name"].tolist() == [rows[4][0]]
    write_clip_table("toy/list.csv", rows, "sound,kind,set")
    fit(error=r"list\.csv")


def test_named_clip_table_is_a_dataset_that_shares_the_features(trained):
    swapped = [(*row[:2], "test" if row[2] == "train" else "train") for row in read_fold("toy")]
    write_clip_table("toy/fold2.csv", swapped)
    result = fit("1", dataset="toy/fold2.csv")
    assert "on toy-fold2" in result.stdout and "Seen device" in result.stdout
    assert "extracting" not in result.stderr
    stderr = sweep("1", AS_TRAINED).stderr  # evaluation_setup/ takes precedence, with a notice
    assert "skipping" in stderr and "fold2.csv" in stderr


@posix
def test_dangling_class_directory_is_named():
    write_clips(Path("toy"), CLASS_DIRECTORY_ROWS)
    Path("toy/test/birds").symlink_to("unplugged")
    fit(error="birds")


def test_timestamp_in_a_file_name_is_no_device(fit_dataset):
    rows = [
        (f"{split}/{label}/{label}-2024-05-01-12-{index}.wav", label, split)
        for index, (_, label, split) in enumerate(CLASS_DIRECTORY_ROWS)
    ]
    write_clips(Path("toy"), rows)
    dataset, arrays = fit_dataset()
    assert dataset["shift"] == "" and not any(arrays["place"])


def test_val_clips_serve_validation_and_never_train(fit_dataset):
    write_clips(Path("toy"), CLASS_DIRECTORY_ROWS)
    dataset, arrays = fit_dataset()
    fit("1", "--validate", error="--validate")
    Path("toy/Val/dog").mkdir(parents=True)
    sf.write("toy/Val/dog/a.wav", make_wave("low", 9), SAMPLE_RATE)
    assert fit_dataset()[0]["digest"] == dataset["digest"]
    _, validation = fit_dataset("toy", "--validate")
    assert validation["name"].tolist() == ["Val/dog/a.wav"]
    assert_array_equal(validation["train_name"], arrays["train_name"])


@pytest.mark.parametrize("field", ["device", "city"])
def test_validation_holds_out_a_fifth_of_the_locations_and_one_domain(field):
    clips = []
    for index in range(100):
        city = "prague" if index % 9 == 0 else ["lyon", "vienna"][index % 2]
        for device in "abc" if index % 3 else "ab":
            scene = f"scene{index // 25}"
            clips.append(Clip(f"{index}{device}", scene, "train", device, city, f"{city}-{index}"))
    run_clips = data.select_run_clips(
        field, [*clips, Clip("x", "scene0", "test")], Settings(validate=True)
    )
    train, val = select_split(run_clips, "train"), select_split(run_clips, "test")
    assert not {clip.location for clip in train} & {clip.location for clip in val}
    assert {clip.name for clip in train + val} <= {clip.name for clip in clips}
    seen = mark_seen(train, val, field)
    unseen = {getattr(clip, field) for clip, is_seen in zip(val, seen, strict=True) if not is_seen}
    assert unseen == {"c" if field == "device" else "prague"}
    if field == "device":
        assert len({clip.location for clip in val}) == 20 and len({clip.label for clip in val}) == 4
    assert set(data.select_run_clips(field, clips[::-1], Settings(validate=True))) == set(run_clips)


def test_one_clip_without_a_device_leaves_only_the_overall_accuracy(toy):
    (toy / CLIP).rename(toy / "audio/kitchen.wav")
    rewrite(
        toy / "evaluation_setup/fold1_train.csv",
        lambda text: text.replace(CLIP, "audio/kitchen.wav"),
    )
    fit("1")
    (row,) = read_table()
    assert row["seen"] == row["unseen"] == "" != row["overall"]


def test_tau_files_are_checked_against_their_own_sample_rate(fork):
    make_tau(DEVICE_DIRECTORY, 2, seconds=10)
    data_text = (fork / "data.py").read_text()
    assert data_text.count("44100") == 1
    (fork / "data.py").write_text(data_text.replace("44100", "22050"))
    fit("1", "--epochs=1", "--batch-size=2", dataset="device", root=fork)
    dataset = read_record(find_run("1"))["dataset"]
    assert (dataset["rate"], dataset["file_rates"]) == (22050, [44100, 44100])


def write_clips(root, rows, fold_suffix=None):
    """Write the (name, label, split) rows' audio. `fold_suffix` adds TAU's or TUT's clip tables."""
    for seed, (name, _, _) in enumerate(rows):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        sf.write(root / name, make_wave("low", seed, 0.1), SAMPLE_RATE)
    if fold_suffix:
        (root / "evaluation_setup").mkdir()
        for split in "train", "evaluate":
            lines = ["filename\tscene_label"] if fold_suffix == ".csv" else []
            lines += ["\t".join(row[:2]) for row in rows if row[2] == split]
            (root / f"evaluation_setup/fold1_{split}{fold_suffix}").write_text("\n".join(lines))
    return rows


def write_tau_2022(is_training):
    rows = []
    for label, location, chunk in product(["airport", "park"], range(7), range(2)):
        for device in ["a", "b"] if location < 5 else ["a", "s4"]:
            name = f"audio/{label}-town-{label[0]}{location}-40{location}-{chunk}-{device}.wav"
            rows.append((name, label, "train" if is_training(location, chunk) else "evaluate"))
    write_clips(Path("toy"), rows, ".csv")


def test_tau_2022_has_devices_and_locations(fit_dataset):
    write_tau_2022(lambda location, chunk: location < 5)
    _, arrays = fit_dataset("toy", "--validate")
    assert len({*arrays["train_place"], *arrays["place"]}) == 10
    assert set(arrays["train_device"]) == {"b"} and set(arrays["device"]) == {"a", "b"}


def test_chunks_of_one_tau_2022_recording_stay_in_one_split():
    write_tau_2022(lambda location, chunk: chunk == 0)
    fit(error="town-a0(?!-)")


def test_tut_clip_tables_have_no_header(fit_dataset):
    rows = []
    for index, label in enumerate(["cafe/restaurant", "train", "beach"] * 4):
        rows.append((f"audio/b0{index}_90_100.wav", label, "train" if index < 9 else "evaluate"))
    write_clips(Path("toy"), rows, ".txt")
    dataset, arrays = fit_dataset()
    assert (len(arrays["train_name"]), len(arrays["name"])) == (9, 3)
    assert dataset["classes"] == ["beach", "cafe/restaurant", "train"]


CLASS_DIRECTORY_ROWS = [
    (f"{split}/{label}/{index}.wav", label, split)
    for index, (split, label) in enumerate(product(["train", "train", "test"], ["dog", "train"]))
]


def test_class_named_train_does_not_make_a_csv_file_a_clip_table():
    write_clips(Path("toy"), CLASS_DIRECTORY_ROWS)
    Path("toy/sounds.csv").write_text("filename,fold,category\n0.wav,1,dog\n1.wav,1,train\n")
    assert "4 training clips, 2 test clips, 2 classes" in fit("1").stderr


def test_misplaced_dataset_is_explained():
    write_clips(Path("outer/inner"), CLASS_DIRECTORY_ROWS)
    fit(dataset="outer", error="outer.inner")
    Path("outer/inner/meta").mkdir()
    write_clip_table("outer/inner/meta/l.csv", CLASS_DIRECTORY_ROWS)
    fit(dataset="outer/inner/meta/l.csv", error="no clip .*was found.*meta.train.dog")
