from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import (
    FIRST_RUN,
    ROOT,
    SAMPLE_RATE,
    TINY,
    TRAIN_CLIP,
    find_run,
    fit,
    list_clips,
    make_tau,
    make_wave,
    read_scores,
    run,
    wrap_function,
)
from numpy.testing import assert_allclose
from torch.nn.utils import prune

import predict
from support.utils import UserError


def predict_rows(*arguments, root=ROOT):
    """Return the cells that predict.py prints, with the header as the first row."""
    stdout = run("predict.py", *arguments, root=root).stdout
    return np.array([line.split("\t") for line in stdout.splitlines()])


@pytest.mark.parametrize("systems", [["25"], ["1", "25", "34"]])
def test_test_clips_get_the_scores_of_evaluation(trained, systems):
    arguments = [*(f"--system={system}" for system in systems), *list_clips("toy", "test")]
    expected = np.mean([read_scores(find_run(system)) for system in systems], axis=0)
    assert_allclose(predict_rows(*arguments)[1:, 2].astype(float), expected.max(1), atol=1e-3)
    rows = predict_rows("--dcase", *arguments)
    assert rows[0].tolist() == ["filename", "scene_label", "high", "low"]
    assert rows[1, :2].tolist() == ["audio/high-lyon-1000-0-a.wav", "high"]
    probabilities = expected / expected.sum(axis=1, keepdims=True)
    assert_allclose(rows[1:, 2:].astype(float), probabilities, atol=1e-3)


@pytest.mark.parametrize(
    "suffix, sample_rate, channel_count",
    [("wav", 96000, 6), ("flac", 8000, 2), ("ogg", 48000, 1), ("MP3", 44100, 2)],
)
def test_any_format_scores_like_its_mono_wav(trained, suffix, sample_rate, channel_count):
    Path("mine").mkdir()
    path, gains = f"mine/a.{suffix}", np.linspace(1, 0.2, channel_count)
    sf.write(path, make_wave("low", 5, 3.02, sample_rate)[:, None] * gains, sample_rate)
    sf.write("mono.wav", sf.read(path, always_2d=True)[0].mean(1), sample_rate, "FLOAT")
    actual, expected = np.split(
        predict_rows("--system=25", "--segments", "mine", "mono.wav")[1:], 2
    )
    assert actual[:, 2].tolist() == ["1.00", "2.00", "3.00", "3.02"]
    assert actual[:, 3].tolist() == expected[:, 3].tolist()
    assert_allclose(actual[:, 4].astype(float), expected[:, 4].astype(float), atol=0.01)


def test_loud_chunk_does_not_affect_earlier_chunks(trained):
    quiet, loud = make_wave("low", 0, seconds=2), make_wave("high", 0, 0.5) * 1e4
    sf.write("quiet.wav", quiet, SAMPLE_RATE, "FLOAT")
    sf.write("both.wav", np.concatenate([quiet, loud]), SAMPLE_RATE, "FLOAT")
    rows = predict_rows("--system=1", "--segments", "quiet.wav", "both.wav")[1:, 1:]
    assert rows[2:4].tolist() == rows[:2].tolist()
    assert rows[2:, :2].tolist() == [["0.00", "1.00"], ["1.00", "2.00"], ["2.00", "2.50"]]


def test_unreadable_files_are_named_and_the_others_are_scored(trained):
    Path("bad.wav").write_text("not audio")
    sf.write("endless.wav", np.zeros(13 * 3600), 1)
    files = ["bad.wav", "endless.wav", f"toy/{TRAIN_CLIP}"]
    result = run("predict.py", "--system=1", *files, error=r"bad\.wav.*endless\.wav")
    assert [line.split("\t")[1] for line in result.stdout.splitlines()[1:]] == ["low"]


def test_newer_or_damaged_model_is_refused(trained):
    path = FIRST_RUN / "model.pt"
    torch.save(torch.load(path, weights_only=True) | {"format": 99}, "newer.pt")
    with pytest.raises(UserError, match=r"newer\.pt"):
        predict.load("newer.pt", device="cpu")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"model\.pt"):
        predict.load(path, device="cpu")


def test_four_submissions():
    make_tau(Path("toy"), 2, seconds=0.3)
    Path("eval/audio").mkdir(parents=True)
    for index in 0, 2, 10:
        sf.write(f"eval/audio/{index}.wav", make_wave("low", 50 + index, 0.3), SAMPLE_RATE)
    run("tools/submit.py", "eval", "--name=Doe_MIT", "--dataset=toy", *TINY)
    directories = sorted(Path("runs/toy").glob("*seed*"))
    assert len(directories) == 9 and all("all_clips" in path.name for path in directories)
    single = [path for path in directories if "alpha=0.75" in path.name]
    for number, members in enumerate([single, directories[:4], directories[4:], directories], 1):
        expected = predict_rows(*(f"--model={path}" for path in members), "--dcase", "eval")
        actual = np.loadtxt(f"submission/Doe_MIT_task1a_{number}.output.csv", str, delimiter="\t")
        assert actual[:, 0].tolist() == ["filename", "audio/0.wav", "audio/2.wav", "audio/10.wav"]
        assert_allclose(actual[1:, 2:].astype(float), expected[1:, 2:].astype(float), atol=1e-5)


def test_bad_submission_is_refused_before_any_training(toy):
    Path("eval/audio").mkdir(parents=True)
    Path("eval/evaluation_setup").mkdir()
    Path("eval/evaluation_setup/fold1_test.csv").write_text("filename\naudio/0.wav\naudio/1.wav\n")
    sf.write("eval/audio/0.wav", make_wave("low", 50), SAMPLE_RATE)
    for arguments, error in [
        (["eval", "--name=Doe"], "--name"),
        (["eval"], r"audio.1\.wav"),
        (["eval/audio"], r"audio.1\.wav"),
    ]:
        run("tools/submit.py", *arguments, "--dataset=toy", *TINY, error=error)
    assert not Path("runs").exists()


def test_file_name_with_a_leading_dash_stays_usable(trained):
    sf.write("-0BIyq_30.wav", make_wave("low", 0), SAMPLE_RATE)
    assert predict_rows("--system=1", "./-0BIyq_30.wav")[1, 0] == "./-0BIyq_30.wav"
    assert predict_rows("--system=1", "--dcase", "./-0BIyq_30.wav")[1, 0] == "-0BIyq_30.wav"


def test_python_interface(trained):
    sf.write("a.wav", make_wave("low", 5, 2.5, 32000)[:, None] * [1, 0.5], 32000)
    model = predict.load(str(find_run("25")), device="cpu")
    assert model.classes == ["high", "low"] and not model.network.training
    scores = model.scores(*sf.read("a.wav"))
    assert predict_rows("--system=25", "a.wav")[1, 1:].tolist() == ["low", f"{scores[1]:.4f}"]
    assert_allclose(model.scores(*sf.read("a.wav", dtype="int16")), scores, atol=1e-4)
    embedding = model.embed(*sf.read("a.wav"))
    assert embedding.shape == (3, 12, 8, 8)
    logits = model.network.classifier(torch.tensor(embedding).flatten(1))
    by_duration = np.average(logits.sigmoid().detach(), axis=0, weights=[1, 1, 0.5])
    assert_allclose(by_duration, scores, atol=1e-5)
    with pytest.raises(ValueError, match="uint8"):
        model.scores(np.zeros(100, np.uint8), 32000)
    with pytest.raises(ValueError, match="channels"):
        model.scores(sf.read("a.wav")[0].T, 32000)


def test_ensemble_gives_each_member_its_own_feature(trained):
    fit("23", "--epochs=8")  # differs from system 25 only in the filter's size
    expected = (read_scores(find_run("23")) + read_scores(find_run("25"))) / 2
    rows = predict_rows("--system=23", "--system=25", *list_clips("toy", "test"))
    assert_allclose(rows[1:, 2].astype(float), expected.max(axis=1), atol=2e-4)


def test_short_last_chunk_has_a_small_weight(trained):
    model, wave = predict.load(FIRST_RUN, device="cpu"), make_wave("low", 0, 1.006)
    expected = model.scores(wave[:SAMPLE_RATE], SAMPLE_RATE)
    assert_allclose(model.scores(wave, SAMPLE_RATE), expected, atol=0.006)


def test_another_sample_rate_gives_one_warning(trained):
    for name, sample_rate in ("a", 44100), ("b", 16000), ("c", 8000):
        sf.write(f"{name}.wav", make_wave("low", 0, sample_rate=sample_rate), sample_rate)
    stderr = run("predict.py", "--system=34", "a.wav", "b.wav", "c.wav").stderr
    assert stderr.count("warning") == 1 and "16000" in stderr and "44100" in stderr


@pytest.mark.parametrize(
    "file, function, expression",
    [
        ("features.py", "log_mel", "2 * original(*args, **kwargs)"),
        ("features.py", "prepare_clip", "original(args[0] / 4, *args[1:])"),
        ("models.py", "classifier", "original(*args, **kwargs).append(nn.Softsign())"),
    ],
)
def test_model_is_refused_once_the_code_gives_other_logits(
    trained, fork, file, function, expression
):
    wrap_function(fork / file, function, expression)
    run("predict.py", "--model", FIRST_RUN, f"toy/{TRAIN_CLIP}", root=fork, error="seed=0.source")


def test_only_weights_that_prediction_ignores_may_be_added_or_missing(trained, fork):
    clip = f"toy/{TRAIN_CLIP}"
    content = torch.load(FIRST_RUN / "model.pt", weights_only=True)
    content["state"]["old_head.weight"] = torch.ones(2, 2)
    torch.save(content, "old_head.pt")
    with_head = '(net := original(*args, **kwargs)).add_module("new_head", nn.Linear(2, 2)) or net'
    wrap_function(fork / "models.py", "build", with_head)
    expected = predict_rows("--model", FIRST_RUN, clip)
    assert predict_rows("--model=old_head.pt", clip, root=fork).tolist() == expected.tolist()
    del content["state"]["classifier.6.bias"]
    torch.save(content, "no_bias.pt")
    run("predict.py", "--model=no_bias.pt", clip, root=fork, error=r"no_bias\.pt")


def test_wildcards_are_expanded_for_shells_that_do_not(trained):
    stdout = run("predict.py", "--system=1", "toy/audio/low-lyon-?-*.wav").stdout
    names = [Path(line.split("\t")[0]).name for line in stdout.splitlines()[1:]]
    assert names == [f"low-lyon-{location}-0-a.wav" for location in (1, 3, 5, 7)]
    run("predict.py", "--system=1", "toy/*.mp3", error="mp3 is missing")


def test_pruned_model_can_be_saved_and_predicts(trained):
    clip = list_clips("toy", "test")[0]
    model = predict.load(FIRST_RUN, "cpu")
    original_score = model.scores(*sf.read(clip)).max()
    prune.l1_unstructured(model.network.classifier[0], "weight", amount=0.9)
    model.network.convolutions[0].norm.running_mean += 0.1
    model.save("pruned.pt")
    score = float(run("predict.py", "--model=pruned.pt", clip).stdout.split()[-1])
    assert score == pytest.approx(model.scores(*sf.read(clip)).max(), abs=1e-4)
    assert abs(score - original_score) > 0.01

    with pytest.raises(UserError, match="new file"):
        model.save(FIRST_RUN / "model.pt")
    model.network.classifier[2] = torch.nn.Tanh()  # which models.build would not restore
    with pytest.raises(UserError, match="layers differ"):
        model.save("other.pt")
    assert not Path("other.pt").exists()
