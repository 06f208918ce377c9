"""Audio -> time-frequency features. Pure functions; arrays are (..., frequency, time).

Section and algorithm numbers are the paper's; "report" is the DCASE 2020 report.
"""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
lazy from scipy import fft, ndimage, signal, sparse

from support import audio

FFT_POINTS = 2048
WINDOW_SECONDS = 0.025
HOP_SECONDS = 0.010
BANDS = 128
LOWEST_MEL_HZ = 20
RANGE_DB = 80  # kept below the clip's maximum
SEGMENT_FRAMES = 128
SHORT_FILTER_SIZE = 11  # frames: the other median filter of the report's three-way split


def load_audio(path: str | Path, sample_rate: int) -> np.ndarray:
    """Return the file as (samples,) float32. Prediction reads chunks and does not call this, so a
    change to the wave, such as normalising its peak, belongs in prepare_clip."""
    samples, file_rate = audio.read_file(Path(path))
    return resample(convert_to_mono(samples), file_rate, sample_rate)


def convert_to_mono(samples: np.ndarray) -> np.ndarray:
    """Average the channels: (samples, channels) -> (samples,)."""
    total = samples[:, 0]
    for channel in samples.T[1:]:  # much faster than mean(axis=1)
        total = total + channel
    return total / samples.shape[1]


def resample(wave: np.ndarray, source_rate: int, target_rate: int) -> np.ndarray:
    if source_rate == target_rate:
        return wave
    return signal.resample_poly(wave, target_rate, source_rate).astype(np.float32)


def count_frames(sample_count: int, sample_rate: int) -> int:
    """Return the number of frames. Rounding keeps it stable if a clip lacks a few samples."""
    return max(1, round(sample_count / int(HOP_SECONDS * sample_rate)))


def power_spectrogram(wave: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return (1025, frames), from centred frames and a periodic Hamming window (section III-B)."""
    length, hop = int(WINDOW_SECONDS * sample_rate), int(HOP_SECONDS * sample_rate)
    if length > FFT_POINTS:
        raise ValueError(f"sample_rate={sample_rate} gives a window longer than FFT_POINTS")
    window = np.hamming(length + 1)[:-1].astype(np.float32)
    padded = np.pad(wave, (length + 1) // 2, mode="reflect")
    frames = sliding_window_view(padded, length)[::hop][: count_frames(len(wave), sample_rate)]
    power = np.empty((FFT_POINTS // 2 + 1, len(frames)), np.float32)
    block = np.zeros((64, FFT_POINTS), np.float32)  # small enough to stay in the CPU's cache
    for start in range(0, len(frames), len(block)):
        part = frames[start : start + len(block)]
        np.multiply(part, window, out=block[: len(part), :length])
        spectrum = fft.rfft(block[: len(part)])
        power[:, start : start + len(part)] = (spectrum.real**2 + spectrum.imag**2).T
    return power


def mel_edges(sample_rate: int) -> np.ndarray:
    """Return the triangles' corners in Hz. Slaney's scale is linear to 1 kHz, then logarithmic."""
    mels_per_hz, mel_at_1_khz = 0.015, 15
    log_step = np.log(6.4) / 27  # 27 mels from 1 to 6.4 kHz
    top = mel_at_1_khz + np.log(sample_rate / 2000) / log_step  # at half the sample rate
    mels = np.linspace(LOWEST_MEL_HZ * mels_per_hz, top, BANDS + 2)
    above = 1000 * np.exp((mels - mel_at_1_khz) * log_step)
    return np.where(mels < mel_at_1_khz, mels / mels_per_hz, above)


@cache
def mel_bank(sample_rate: int) -> sparse.csr_array:
    """Return (128, 1025) triangular filters of unit area."""
    hz = fft.rfftfreq(FFT_POINTS, 1 / sample_rate)
    bank = []
    for low, centre, high in sliding_window_view(mel_edges(sample_rate), 3):
        bank.append(np.interp(hz, [low, centre, high], [0, 2 / (high - low), 0]))
    return sparse.csr_array(np.array(bank, np.float32))


@cache
def wavelet_bank() -> sparse.csr_array:
    """Return (128, 1025) Gaussians: 16 evenly spaced, then 16 per octave (report, section 2.1)."""
    ratio = 2 ** (-1 / 16)
    high = ratio ** np.arange(111, -1, -1) / (1 + 2 ** (3 / 16))  # in cycles per sample
    high_sigma = high * (1 - ratio) / ((1 + ratio) * np.sqrt(np.log(2)))
    centre = np.concatenate([high[0] * np.arange(16) / 16, high])[:, None]
    sigma = np.concatenate([np.full(16, 0.1 / 1024), high_sigma])[:, None]
    bank = np.exp(-((np.arange(FFT_POINTS) / FFT_POINTS - centre) ** 2) / (2 * sigma**2))
    bank[1:, 0] = 0
    bank /= np.abs(fft.ifft(bank)).sum(axis=1, keepdims=True)
    bank[bank < 1e-20] = 0  # 200 dB down, far below the floor
    return sparse.csr_array(bank[:, : FFT_POINTS // 2 + 1].astype(np.float32))


def convert_to_db(power: np.ndarray) -> np.ndarray:
    level = 10 * np.log10(np.maximum(power, 1e-10))
    return np.maximum(level, level.max() - RANGE_DB)


def log_mel(power: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return (128, frames) in dB (section III-B). The logarithm follows the filter bank, as in the
    author's code; the paper states the opposite order."""
    return convert_to_db(mel_bank(sample_rate) @ power)


def scalogram(power: np.ndarray) -> np.ndarray:
    """Return (128, frames) in dB (report, section 2.1)."""
    return convert_to_db(wavelet_bank() @ power)


def median_filter(rows: np.ndarray, size: int) -> np.ndarray:
    """Apply equation 1 along each row, with mirrored ends."""
    if size < 1 or size % 2 == 0:
        raise ValueError(f"size must be odd and positive, not {size}")
    half = size // 2
    padded = np.pad(rows, [(0, 0), (half, half)], mode="symmetric")
    # scipy's fast median takes 1-D input only. The padding keeps the joined rows apart.
    filtered = ndimage.median_filter(padded.ravel(), size).reshape(padded.shape)
    return filtered[:, half : half + rows.shape[1]]


def sdbd(feature: np.ndarray, *sizes: int) -> np.ndarray:
    """Apply sound-duration-based decomposition (algorithm 1) once per size.
    Return (len(sizes) + 1, 128, frames), with the longest sounds first."""
    s, shorter = feature, []
    for size in sorted(sizes):
        s_long = median_filter(s, size)
        s_short = s - s_long
        shorter.append(s_short)
        s = s_long  # which the next size splits again
    return np.stack([s, *reversed(shorter)])


def hpss(power: np.ndarray, size: int) -> np.ndarray:
    """Return (2, 1025, frames): the harmonic and the percussive part (algorithm 2)."""
    along_time = median_filter(power, size)
    along_frequency = median_filter(power.T, size).T
    masks = np.stack([along_time, along_frequency])  # harmonic, percussive
    masks[:, ~masks.any(axis=0)] = 1  # 0 / 0 counts as 1 / 2
    masks /= masks.sum(axis=0)
    return masks * power


def lsmn(feature: np.ndarray) -> np.ndarray:
    """Apply log-spectral mean normalisation (equation 5)."""
    return feature - feature.mean(axis=-1, keepdims=True, dtype=np.float64).astype(np.float32)


def time_difference(feature: np.ndarray) -> np.ndarray:
    """Apply the filter [-1, 0, 1] along time, with the end frames repeated (report, system A)."""
    return ndimage.correlate1d(feature, [-1, 0, 1], mode="nearest")


# The values of Settings.feature: (power, sample rate, filter size) -> components, longest first.
FEATURES: dict[str, Callable[[np.ndarray, int, int], np.ndarray | list[np.ndarray]]] = {
    "logmel": lambda power, rate, size: [log_mel(power, rate)],
    "lsmn": lambda power, rate, size: [lsmn(log_mel(power, rate))],
    "sdbd": lambda power, rate, size: sdbd(log_mel(power, rate), size),
    "hpss": lambda power, rate, size: [log_mel(part, rate) for part in hpss(power, size)],
    "scalogram": lambda power, rate, size: [scalogram(power)],
    "scalogram_diff": lambda power, rate, size: [time_difference(scalogram(power))],
    "scalogram_sdbd": lambda power, rate, size: sdbd(scalogram(power), size, SHORT_FILTER_SIZE),
}


def extract_feature(wave: np.ndarray, sample_rate: int, name: str, size: int) -> np.ndarray:
    """Return one clip's feature as (components, 128, frames)."""
    return np.asarray(FEATURES[name](power_spectrogram(wave, sample_rate), sample_rate, size))


def cut_segments(feature: np.ndarray) -> np.ndarray:
    """Return (segments, components, 128, 128) float16. The last wraps around (section III-C)."""
    segment_count = math.ceil(feature.shape[-1] / SEGMENT_FRAMES)
    frames = np.arange(segment_count * SEGMENT_FRAMES) % feature.shape[-1]
    wrapped = feature.astype(np.float16).take(frames, axis=-1)
    return np.stack(np.split(wrapped, segment_count, axis=-1))


def prepare_clip(
    wave: np.ndarray, sample_rate: int, name: str, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a wave's segments and, for normalisation, each bin's sum, minimum and maximum over
    time. Training and prediction both call this, so edits to the wave belong here."""
    feature = extract_feature(wave, sample_rate, name, size)
    statistics = [feature.sum(-1, dtype=np.float64), feature.min(-1), feature.max(-1)]
    return cut_segments(feature), np.stack(statistics)  # statistics: (3, components, 128)
