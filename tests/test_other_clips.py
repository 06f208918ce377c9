"""evaluate.py --test"""

import re
import shutil
from pathlib import Path

import pytest
import soundfile as sf
from conftest import SAMPLE_RATE, TRAIN_CLIP, fit, make_wave, read_table, run


def write_phone_clips(*clips):
    """Write each (name, band) pair under phone/."""
    for index, (name, band) in enumerate(clips):
        Path("phone", name).parent.mkdir(parents=True, exist_ok=True)
        sf.write(Path("phone", name), make_wave(band, 500 + index), SAMPLE_RATE)


def test_test_split_gets_the_metrics_of_training(trained):
    shutil.rmtree("cache")
    paths = sorted(Path().rglob("*"))
    for stored, rescored in zip(read_table(), read_table("--test=toy"), strict=True):
        assert stored.items() <= rescored.items()
    stored, rescored = read_table("--system=25")[0], read_table("--system=25", "--test=toy")[0]
    assert float(rescored["log_loss"]) == pytest.approx(float(stored["log_loss"]), abs=1e-3)
    assert sorted(Path().rglob("*")) == paths


def test_class_directories_with_fewer_classes(trained):
    write_phone_clips(*((f"Low/{index}.wav", "low") for index in range(3)), ("Low/3.wav", "high"))
    (row,) = read_table("--system=34", "--test=phone")
    assert (row["overall"], row["class:low"], row["seen"]) == ("75.00", "75.00", "")
    assert read_table("--compare", "1", "34", "--test=phone")[0]["second"] == "75.0"
    assert read_table("--ensemble", "1", "34", "--test=phone")[0]["overall"] == "75.00"
    stdout = run("evaluate.py", "--test=phone").stdout
    assert stdout.startswith("Results: accuracy (%) on phone, trained on toy")
    write_phone_clips(("birds/0.wav", "high"))
    run("evaluate.py", "--test=phone", error="birds.*high.*low")


def test_clip_table_is_checked_against_the_training_clips(trained):
    clips = [("low-oslo-1-0-a.wav", "low"), ("low-oslo-2-0-x.wav", "high")]
    write_phone_clips(*clips, ("low-lyon-3-9-x.wav", "low"))  # a training location
    shutil.copy(Path("toy", TRAIN_CLIP), "phone/low-oslo-3-0-x.wav")  # a training clip
    lines = [f"{path.name};low" for path in Path("phone").iterdir()]
    Path("phone/list.csv").write_text("\n".join(["filename;label", *lines]))
    (row,) = read_table("--only=34", "--test=phone/list.csv")
    assert (row["seen"], row["unseen"], row["overall"]) == ("100.00", "0.00", "50.00")
    assert re.findall(r"\d+", row["overlap"]) == ["2", "4"]


def test_validation_run_gets_its_test_accuracy(toy):
    fit("1", "--validate")
    (row,) = read_table("--system=1", "--test=toy")
    assert row["validate"] == "True" and row["device:s4"]
    assert "Validation" not in run("evaluate.py", "--test=toy").stdout
