"""Reference implementations for the benchmark and the tests. They import no project code."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.signal import medfilt
from torch import Tensor, nn


def extract_librosa_features(path: Path, method: str) -> list[np.ndarray]:
    """Return SDBD 201 for `method` "2-D medfilt" or "medfilt by rows", and HPSS 201 for "hpss"."""
    import librosa

    wave, sample_rate = librosa.load(path, sr=None)
    window_length, hop_length = int(0.025 * sample_rate), int(0.010 * sample_rate)
    stft = librosa.stft(
        wave, hop_length=hop_length, win_length=window_length, window="hamming", pad_mode="reflect"
    )
    power = np.abs(stft) ** 2

    def log_mel(power: np.ndarray) -> np.ndarray:
        return librosa.power_to_db(librosa.feature.melspectrogram(S=power, sr=sample_rate, fmin=20))

    if method == "hpss":
        return [log_mel(part) for part in librosa.decompose.hpss(power, kernel_size=201, power=1)]
    s = log_mel(power)
    if method == "2-D medfilt":
        s_long = medfilt(s, (1, 201))
    else:
        s_long = np.array([medfilt(row, 201) for row in s])
    return [s_long, s - s_long]


class TableOne(nn.Module):
    """The network of Table I, built from stock layers in the paper's order."""

    def __init__(
        self,
        input_count: int,
        auxiliary: bool,
        filters: int = 48,
        units: int = 256,
        classes: int = 10,
        time_pool: bool = False,
    ):
        def build_block(inputs: int, outputs: int) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, groups=input_count, bias=False)
            return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

        def build_head(inputs: int) -> nn.Sequential:
            return nn.Sequential(
                nn.Flatten(),
                *(nn.Linear(inputs, 4 * units), nn.BatchNorm1d(4 * units), nn.ReLU()),
                *(nn.Linear(4 * units, units), nn.BatchNorm1d(units), nn.ReLU()),
                nn.Linear(units, classes),
            )

        super().__init__()
        self.long_channel_count = 4 * filters // input_count
        self.body = nn.Sequential(
            *(*build_block(input_count, filters), nn.MaxPool2d(2)),
            *(*build_block(filters, 2 * filters), nn.MaxPool2d(2)),
            *(*build_block(2 * filters, 4 * filters), nn.MaxPool2d(2)),
            *build_block(4 * filters, 4 * filters),
            *(*build_block(4 * filters, 4 * filters), nn.MaxPool2d(2)),
        )
        self.time_pool = nn.AvgPool2d((1, 8)) if time_pool else nn.Identity()
        self.head = build_head(4 * filters * (8 if time_pool else 64))
        self.auxiliary = build_head(self.long_channel_count * 8) if auxiliary else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        z = self.body(x)
        logits = self.head(self.time_pool(z))
        if self.auxiliary is None:
            return logits, None
        return logits, self.auxiliary(z[:, : self.long_channel_count].mean(3))


def compute_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the BCE of the main classifier plus the RCE (alpha=1) of the auxiliary one."""
    logits, aux = model(x)
    main = F.binary_cross_entropy_with_logits(logits.float(), y)
    return main if aux is None else main - F.binary_cross_entropy_with_logits(aux.float(), 1 - y)


def sample_mixup_batch(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    indices = torch.randint(len(x), (100,), device=x.device)
    x, y = x[indices].float(), y[indices]
    partner = torch.rand(100, device=x.device).argsort()
    w = torch.rand(100, 1, device=x.device)
    return torch.lerp(x[partner], x, w[..., None, None]), torch.lerp(y[partner], y, w)


def build_plain_step(input_count: int, auxiliary: bool, device: str) -> Callable[[], object]:
    """Return a training step like the author's: float32, with the data and mixup on the CPU."""
    model = TableOne(input_count, auxiliary).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=1e-4)
    data = torch.randn(1000, input_count, 128, 128), torch.eye(10).repeat(100, 1)

    def step() -> None:
        optimizer.zero_grad()
        compute_loss(model, *(t.to(device) for t in sample_mixup_batch(*data))).backward()
        optimizer.step()

    return step


def build_stock_step(input_count: int, auxiliary: bool, device: str) -> Callable[[], object]:
    """Return the fastest stock PyTorch training step: bf16, channels last, compiled, fused Adam,
    data on the GPU, and the whole step in one CUDA graph."""
    model = TableOne(input_count, auxiliary).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(
        model.parameters(), 1e-4, weight_decay=1e-4, fused=True, capturable=True
    )
    segments = torch.randn(1000, input_count, 128, 128).half().to(device)
    labels = torch.eye(10).repeat(100, 1).to(device)

    @torch.compile
    def forward() -> Tensor:
        x, y = sample_mixup_batch(segments, labels)
        return compute_loss(model, x.to(memory_format=torch.channels_last), y)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            total = forward()
        total.backward()
        optimizer.step()

    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keep_alive=step: graph.replay()  # type: ignore[misc]
