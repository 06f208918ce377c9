import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import (
    FIRST_RUN,
    SAMPLE_RATE,
    call_at_epoch_start,
    edit,
    find_run,
    fit,
    insert_before,
    is_reused,
    list_clips,
    make_tau,
    make_wave,
    read_record,
    read_scores,
    read_table,
    read_weights,
    run,
    run_code,
    simulate_full_disk,
)
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

import features
import train
from systems import SYSTEMS, Settings
from train import get_lr_factor


@pytest.fixture(scope="module")
def fit_small(tmp_path_factory):
    """A function that trains on four short clips with a shared cache, and returns the run."""
    dataset = make_tau(tmp_path_factory.mktemp("small") / "toy", 4, seconds=0.3)

    def fit_and_find(system, *options):
        runs_directory = tmp_path_factory.mktemp("runs")
        directories = [f"--cache={dataset.parent / 'cache'}", f"--runs={runs_directory}"]
        fit(system, "--no-table", *directories, *options, dataset=dataset)
        return find_run(system, runs_directory)

    return fit_and_find


# test_wiring.py trains the other code paths, and checks the settings of every row.
@pytest.mark.parametrize("system", ["R", "C", "X1"])
def test_each_code_path_trains(fit_small, system):
    first, second = read_record(fit_small(system))["history"]
    assert 0 < first["loss"] < 2 and first["loss"] != second["loss"]
    assert (first["aux_loss"] != 0) == (SYSTEMS[system].aux_loss != "none")


# Each field of Settings: a system, and an option that gives the field another value.
SETTING_CASES = {
    "feature": ("5", "--feature=hpss"),
    "size": ("5", "--size=11"),
    "dlds": ("5", "--dlds"),
    "mask_long": ("5", "--mask-long"),
    "aux_loss": ("34", "--aux-loss=defocus"),
    "alpha": ("34", "--alpha=0.5"),
    "mixstyle": ("5", "--mixstyle"),
    "time_pool": ("5", "--time-pool"),
    "cosine": ("5", "--cosine"),
    "weight_decay": ("5", "--weight-decay=0.1"),
    "batch_size": ("5", "--batch-size=2"),
    "epochs": ("5", "--epochs=3"),
    "lr": ("5", "--lr=0.02"),
    "width": ("5", "--width=0.1"),
    "precision": ("5", "--precision=bf16"),
    "all_clips": ("5", "--all-clips"),
    "validate": ("5", "--validate"),
    "tag": ("5", "--tag=mine"),
    "seed": ("5", "--seed=1"),
}


@pytest.fixture(scope="module")
def baseline_runs(fit_small):
    return {system: fit_small(system, "--precision=fp32") for system in ("5", "34")}


@pytest.mark.parametrize("name", [field.name for field in fields(Settings)])
def test_every_setting_has_an_effect(fit_small, baseline_runs, name):
    system, option = SETTING_CASES[name]  # a new field needs a case
    directories = baseline_runs[system], fit_small(system, "--precision=fp32", option)
    baseline, changed = (read_weights(path)["convolutions.0.conv.weight"] for path in directories)
    assert torch.equal(baseline, changed) == (name == "tag")  # which only labels a run
    assert f"_{name}=" in directories[1].name


def test_weight_decay_shrinks_the_weights(fit_small):
    """A decay that dominates the gradient makes Adam move each weight towards 0 by `lr`."""
    initial, decayed = (
        read_weights(fit_small("1", "--epochs=1", *options))["convolutions.0.conv.weight"]
        for options in (["--lr=1e-12"], ["--lr=1e-3", "--weight-decay=1e6"])
    )
    assert_close(decayed, initial - 1e-3 * initial.sign())


def test_each_precision_gives_a_similar_loss(fit_small):
    directories = [fit_small("34", f"--precision={name}") for name in ("fp32", "bf16", "fp16")]
    losses = [read_record(directory)["history"][0]["loss"] for directory in directories]
    assert len(set(losses)) == 3 and np.ptp(losses) < 0.03


def test_normalisation_uses_only_the_real_frames_of_training_clips(toy):
    for index, path in enumerate(list_clips(toy, "test")):
        sf.write(path, make_wave("low", 50 + index) * 15, SAMPLE_RATE)
    waves = [features.load_audio(path, SAMPLE_RATE) for path in list_clips(toy, "train")]
    frames = np.concatenate(
        [features.extract_feature(wave, SAMPLE_RATE, "sdbd", 201) for wave in waves], -1
    )
    fit("5")
    mean, scale = (read_weights(find_run("5"))[name].numpy() for name in ("mean", "scale"))
    assert_allclose(mean[..., 0], frames.mean(axis=-1), atol=1e-3)
    assert_allclose(np.abs((frames - mean) * scale).max(axis=-1), 1, atol=1e-4)


def test_constant_bins_normalise_to_zero(toy):
    for path in toy.glob("audio/*"):
        sf.write(path, np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    fit("1")
    assert not read_weights(find_run("1"))["scale"].any()


def test_freq_mixstyle_mixes_statistics_over_time():
    x = torch.randn(2, 2, 4, 128, generator=torch.manual_seed(0)) * torch.rand(2, 2, 4, 1) + 3
    x[0, 0, 0] = 1  # a constant bin
    styled = train.freq_mixstyle(x, torch.tensor([1, 0]), torch.tensor([0.25, 1]))
    assert_close(styled[0].mean(-1), 0.25 * x[0].mean(-1) + 0.75 * x[1].mean(-1))
    assert_close(styled[0, 1].std(-1), 0.25 * x[0, 1].std(-1) + 0.75 * x[1, 1].std(-1))
    assert_close(styled[1], x[1])


def test_cosine_schedule_warms_up_for_twenty_steps_and_ends_at_zero():
    factors = [get_lr_factor(Settings(cosine=True, epochs=12), 10, step) for step in range(121)]
    assert_allclose(np.array(factors)[[0, 19, 20, 70, 120]], [0.15, 3, 3, 1.5, 0], atol=1e-12)


def test_101_segments_train_and_every_test_clip_is_scored():
    make_tau(Path("toy"), 101, seconds=0.2)
    stderr = fit("1").stderr
    assert read_scores(find_run("1")).shape == (8, 2)
    assert "101 training clips, 8 test clips, 2 classes" in stderr
    assert "\nepoch   2" in stderr and "%|" not in stderr  # no progress bar without a terminal


def test_training_learns_and_saves_no_auxiliary_weights(trained):
    assert [row["seen"] for row in read_table()] == ["100.00"] * 3
    assert not any("auxiliary" in key for key in read_weights(FIRST_RUN))
    learning_rates = [epoch["lr"] for epoch in read_record(FIRST_RUN)["history"]]
    assert_allclose(learning_rates[:9], [0.01] * 4 + [0.005] * 4 + [0.0025], rtol=1e-6)


def test_short_run_learns_an_easy_dataset_and_prints_its_size(toy):
    stderr = fit("34", "--epochs=6", "--width=0.25", "--lr=1e-3").stderr
    assert read_table()[0]["seen"] == "100.00"
    layers = [(1, 12, 128), (6, 24, 64), (12, 48, 32), (24, 48, 16), (24, 48, 16)]
    dense = 48 * 64 * 256 + 256 * 64 + 64 * 2
    multiply_adds = dense + sum(9 * inputs * outputs * size**2 for inputs, outputs, size in layers)
    parameter_count = dense + 3 * (256 + 64) + 2
    parameter_count += sum((9 * inputs + 2) * outputs for inputs, outputs, _ in layers)
    assert f"{parameter_count:,} parameters, {multiply_adds:,} multiply-adds" in stderr


def test_long_run_keeps_its_running_statistics(fit_small):
    directory = fit_small("1", "--epochs=100", "--batch-size=2", "--width=0.02")
    assert read_weights(directory)["classifier.1.num_batches_tracked"] == 200


def test_named_loss_is_summed_logged_and_stored(trained, fork):
    penalty = 'losses["penalty"] = logits.float().square().mean()'
    insert_before(fork / "train.py", "return losses", penalty)
    stderr = fit("34", "--runs=penalised", root=fork).stderr
    epoch = read_record(find_run("34", "penalised"))["history"][1]
    assert f"penalty {epoch['penalty']:.4g}" in stderr
    assert epoch["loss"] != read_record(FIRST_RUN)["history"][1]["loss"]


def test_script_without_a_main_guard_gets_the_scores_of_train_py(toy, expected_scores):
    result = run_code("""
        import dataclasses, numpy, train, systems
        settings = dataclasses.replace(systems.SYSTEMS["34"], width=0.06, epochs=20, lr=0.01)
        segments = train.load_segments("toy", settings)
        model = train.fit(settings, segments)
        numpy.save("scores.npy", train.score_test_clips(model, settings, segments))
        print(segments.test_labels, next(train.epoch_batches(segments, settings, 0))[0].shape)
    """)
    assert result.stdout == "[0 0 0 0 1 1 1 1] torch.Size([8, 2, 128, 128])\n"
    assert_array_equal(np.load("scores.npy"), expected_scores)
    assert not Path("runs").exists()


def test_batch_has_the_domain_index_of_each_segment(toy):
    for path in toy.glob("audio/low-lyon-?-0-a.wav"):  # the device now follows the class
        path.rename(path.with_name(path.name.replace("-a.", "-z.")))
    clip_table = toy / "evaluation_setup/fold1_train.csv"
    clip_table.write_text(clip_table.read_text().replace("a.wav\tlow", "z.wav\tlow"))
    run_code("""
        import pathlib, systems, train
        segments = train.load_segments(pathlib.Path("toy"), systems.Settings())
        batch = next(train.epoch_batches(segments, systems.Settings(), 0))
        assert segments.domain_names == ["a", "z"] and batch.domains.equal(batch.labels)
    """)


def test_break_in_the_epoch_loop_keeps_that_epoch(toy, fork):
    text = (fork / "train.py").read_text()
    text, count = re.subn(r"(?m)^( +)\S*log_epoch\(.*\n", r"\g<0>\1if epoch == 1: break\n", text)
    assert count == 1
    (fork / "train.py").write_text(text)
    assert "\nepoch   2" in fit("1", "--epochs=9", root=fork).stderr
    assert [epoch["epoch"] for epoch in read_record(find_run("1"))["history"]] == [1, 2]


def test_non_finite_loss_stops_and_keeps_the_last_finite_checkpoint(toy):
    poison = "F.binary_cross_entropy_with_logits = lambda x, y: x.sum() * numpy.nan"
    setup = "import torch.nn.functional as F" + call_at_epoch_start(f"if epoch == 1: {poison}")
    fit("34", "--save-every=0", setup=setup, error=r"epoch\D{1,3}2.*--lr")
    checkpoint = torch.load(find_run() / "checkpoint.pt", weights_only=True)
    assert len(checkpoint["history"]) == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["state"]["model"].values())


def test_validation_never_depends_on_a_test_clip():
    toy = make_tau(Path("toy"), 20, seconds=0.3)
    fit("34")
    result = fit("34", "--validate")
    assert result.stdout.startswith("Validation") and "extracting" not in result.stderr
    assert "16 training clips, 4 validation clips" in result.stderr
    assert result.stderr.count("  accuracy ") == 2
    (directory,) = Path("runs/toy").glob("*validate*")
    scores, last_epoch = read_scores(directory), read_record(directory)["history"][-1]
    assert float(read_table("--validate")[0]["overall"]) == pytest.approx(last_epoch["accuracy"])

    for index, path in enumerate(list_clips(toy, "test")):
        sf.write(path, make_wave("low", 50 + index) * 9, SAMPLE_RATE)
    assert is_reused("34", "--validate")
    shutil.rmtree(directory)
    fit("34", "--validate")
    assert_array_equal(read_scores(directory), scores)


@pytest.mark.parametrize(
    "options, error",
    [
        ("--system 99", "99"),
        ("--system 34 --size 200", "--size.*200"),
        ("--system 34 --alpha 1.5", r"--alpha.*1\.5"),
        ("--system 34 --alpha nan", "--alpha.*nan"),
        ("--system 34 --epochs 0", "--epochs"),
        ("--system 34 --width 0", "--width"),
        ("--system 34 --batch-size 1", "--batch-size"),
        ("--system 34 --feature mfcc", "--feature.*mfcc"),
        ("--system 34 --tag a/b", "--tag"),
        ("--system 34 --device gpu", "--device.*gpu"),
        ("--system 34 --save-every -1", "--save-every.*-1"),
        ("--system 34 --validate --all-clips", "--validate"),
        ("--system 34 --keep --overwrite", "--overwrite"),
        ("--system 1 --size 31", "--size"),
        ("--system 1 --feature sdbd", "--size"),
        ("--system 1 --dlds", "dlds"),
        ("--system 25 --mask-long", "mask"),
        ("--system 5 --alpha 0.5", "--alpha"),
        ("--system 25 --aux-loss rce", "--aux-loss"),
        ("--system 34", r"download\.py.*--demo"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, error):
    run("train.py", *options.split(), error=error)
    assert not list(Path().iterdir())


def test_feature_of_the_wrong_shape_names_both_shapes(fork):
    edit(fork / "features.py", "BANDS = 128", "BANDS = 64")
    fit("R", root=fork, error=r"\(1, 128, 128\).*expected \(components, 64, 128\)")


@pytest.mark.parametrize("variant", ["plain", "validate", "resumed", "eval at the end"])
def test_short_run_leaves_frozen_batch_norm_unchanged(toy, fork, variant):
    freeze = "model.convolutions.requires_grad_(False).eval()"
    insert_before(fork / "train.py", "batches = epoch_batches(", freeze)
    if variant == "eval at the end":
        insert_before(fork / "train.py", 'figures["seconds"]', "model.eval()")
    if variant == "resumed":  # after the last epoch, so that the loop does not run
        fit("34", "--save-every=0", root=fork, setup=simulate_full_disk("model.pt"), error="full")
    stderr = fit("34", *["--validate"] * (variant == "validate"), root=fork).stderr
    assert stderr.count("recomputed the statistics of 4 BN layers") == 1
    weights = read_weights(find_run())
    assert not weights["convolutions.0.norm.running_mean"].any()
    assert weights["classifier.1.num_batches_tracked"] == 4
