import numpy as np
import pytest
import scipy.signal
import soundfile as sf
from conftest import SAMPLE_RATE
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import features


def make_noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def compute_sliding_median(rows, size):
    frames = rows.shape[1]
    index = np.arange(-(size // 2), frames + size // 2) % (2 * frames)
    mirrored = rows[:, np.minimum(index, 2 * frames - 1 - index)]
    return np.median(sliding_window_view(mirrored, size, axis=1), axis=-1)


@pytest.mark.parametrize("frames", [1, 2, 7, 100, 300])
@pytest.mark.parametrize("size", [3, 11, 201])
def test_median_is_a_sliding_median(frames, size):
    rows = make_noise(5, frames).round(2)
    assert_array_equal(features.median_filter(rows, size), compute_sliding_median(rows, size))


@pytest.mark.parametrize("sample_rate", [44100, 48000])
def test_spectrogram_matches_scipy(sample_rate):
    wave, length = make_noise(sample_rate), int(0.025 * sample_rate)
    window = np.zeros(2048)
    window[(2048 - length) // 2 :][:length] = scipy.signal.get_window("hamming", length)
    spectrum = scipy.signal.stft(
        wave, sample_rate, window, 2048, 2048 - sample_rate // 100, boundary="even"
    )[2]
    expected = np.abs(spectrum[:, :100] * window.sum()) ** 2
    assert_allclose(features.power_spectrogram(wave, sample_rate), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sample_count", [479_999, 480_000, 480_001])
def test_ten_seconds_give_1000_frames(sample_count):
    assert features.power_spectrogram(make_noise(sample_count), 48000).shape == (1025, 1000)


def test_mel_bank_has_unit_area_and_slaneys_spacing():
    area = features.mel_bank(SAMPLE_RATE).toarray().sum(axis=1) * SAMPLE_RATE / 2048
    assert_allclose(area[70:], 1, atol=0.01)
    edges = features.mel_edges(SAMPLE_RATE)
    assert_allclose(edges[[0, -1]], [20, 22050])
    hz_step, log_step = np.diff(edges[edges < 1000]), np.diff(np.log(edges[edges > 1000]))
    assert_allclose(hz_step / (200 / 3), log_step[0] / (np.log(6.4) / 27))
    assert_allclose(log_step, log_step[0])


def test_bank_acts_on_power_and_the_floor_is_80_db_down():
    power = np.ones((1025, 3), np.float32) * [1e4, 1e2, 1e-9]
    level = features.log_mel(power, SAMPLE_RATE)
    assert level[100, 0] == pytest.approx(10 * np.log10(1e4 * 2048 / SAMPLE_RATE), abs=0.05)
    assert_allclose(level[:, 0] - level[:, 1], 20, atol=1e-3)
    assert_allclose(level[:, 2], level.max() - 80, atol=1e-3)


def test_wavelets_are_sixteen_to_the_octave():
    bank = features.wavelet_bank().toarray()
    centres = bank @ np.arange(1025) / bank.sum(axis=1)
    assert_allclose(centres[80:120] / centres[64:104], 2, rtol=1e-3)
    assert bank[-1].argmax() == round(2048 / (1 + 2 ** (3 / 16)))
    assert_allclose(np.abs(np.fft.ifft(bank[:120], 2048)).sum(axis=1), 1, rtol=1e-3)
    assert bank[0, 0] > 0 and not bank[1:, 0].any()


def test_sdbd_components():
    s = make_noise(128, 300)
    assert_array_equal(features.sdbd(s, 31)[0], compute_sliding_median(s, 31))
    s_long, s_medium, s_short = features.sdbd(s, 201, 11)
    assert_array_equal(s_short, s - compute_sliding_median(s, 11))
    assert_array_equal(s_long, compute_sliding_median(compute_sliding_median(s, 11), 201))
    assert_allclose(s_long + s_medium + s_short, s, atol=1e-6)
    assert_allclose(features.sdbd(s, 201).sum(axis=0), s, atol=1e-6)


def test_gain_moves_s_long_and_leaves_s_short():
    quiet, loud = (
        features.extract_feature(make_noise(SAMPLE_RATE) * gain, SAMPLE_RATE, "sdbd", 201)
        for gain in (1, 10)
    )
    assert_allclose(loud[0] - quiet[0], 20, atol=1e-3)
    assert_allclose(loud[1], quiet[1], atol=1e-3)


def test_hpss_follows_algorithm_2():
    power = make_noise(40, 50) ** 2
    along_time, along_frequency = (
        compute_sliding_median(power, 11),
        compute_sliding_median(power.T, 11).T,
    )
    harmonic, percussive = features.hpss(power, 11)
    assert_allclose(harmonic, power * along_time / (along_time + along_frequency), rtol=1e-5)
    assert_allclose(harmonic + percussive, power, rtol=1e-5)
    speck = np.zeros((40, 50), np.float32)
    speck[20, 20] = 1
    assert_array_equal(features.hpss(speck, 11), [speck / 2, speck / 2])


def test_lsmn_and_time_difference():
    s = np.array([[1, 2, 4, 9]], np.float32)
    assert_array_equal(features.lsmn(s), [[-3, -2, 0, 5]])
    assert_array_equal(features.time_difference(s), [[1, 3, 7, 5]])


@pytest.mark.parametrize("name", features.FEATURES)
@pytest.mark.parametrize("sample_count", [1, SAMPLE_RATE])
def test_silence_gives_finite_features(name, sample_count):
    assert np.isfinite(
        features.extract_feature(np.zeros(sample_count, np.float32), SAMPLE_RATE, name, 201)
    ).all()


def test_last_segment_wraps_around():
    segments = features.cut_segments(np.broadcast_to(np.arange(1000.0), (2, 128, 1000)))
    assert segments.shape == (8, 2, 128, 128)
    assert segments[7, 1, 5].tolist() == [*range(896, 1000), *range(24)]


def test_audio_is_mixed_down_and_resampled():
    def make_tone(sample_rate):
        return np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)

    sf.write("a.flac", np.stack([0.8 * make_tone(48000), 0.2 * make_tone(48000)], axis=1), 48000)
    wave = features.load_audio("a.flac", SAMPLE_RATE)
    assert wave.dtype == np.float32
    assert_allclose(wave[100:-100], 0.5 * make_tone(SAMPLE_RATE)[100:-100], atol=2e-3)
