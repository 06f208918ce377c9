"""Table I with one group of filters per input (section IV-C), and the auxiliary classifier."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from features import BANDS, SEGMENT_FRAMES
from systems import Settings


def scaled(units: int, width: float, groups: int = 1) -> int:
    """Return a layer's size at this `width`, as a multiple of `groups`."""
    return max(1, round(units * width / groups)) * groups


class Block(nn.Module):
    """3x3 convolution, BN, ReLU and optional 2x2 max pooling."""

    def __init__(self, inputs: int, filters: int, groups: int, pool: bool):
        super().__init__()
        self.conv = nn.Conv2d(inputs, filters, 3, padding=1, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(filters)
        self.pool = nn.MaxPool2d(2) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.norm(self.conv(x))).relu()  # ReLU last: same values, fewer of them


def table_one(inputs: int, width: float) -> nn.Sequential:
    """Return rows 2-10: (batch, inputs, 128, 128) -> (batch, 192, 8, 8). The inputs never mix, so
    the first 192 / inputs channels depend on S_long alone."""
    c48, c96, c192 = (
        scaled(48, width, inputs),
        scaled(96, width, inputs),
        scaled(192, width, inputs),
    )
    return nn.Sequential(
        Block(inputs, c48, groups=inputs, pool=True),  # rows 2-3
        Block(c48, c96, groups=inputs, pool=True),  # rows 4-5
        Block(c96, c192, groups=inputs, pool=True),  # rows 6-7
        Block(c192, c192, groups=inputs, pool=False),  # row 8
        Block(c192, c192, groups=inputs, pool=True),  # rows 9-10
    )


def classifier(in_features: int, classes: int, width: float) -> nn.Sequential:
    """Return rows 12-14. The sigmoid is left to the losses and to Network.scores."""
    first, second = scaled(1024, width), scaled(256, width)
    return nn.Sequential(
        nn.Linear(in_features, first),
        nn.BatchNorm1d(first),
        nn.ReLU(),
        nn.Linear(first, second),
        nn.BatchNorm1d(second),
        nn.ReLU(),
        nn.Linear(second, classes),
    )


class Network(nn.Module):
    mean: Tensor  # of the training clips; train.py fills in both
    scale: Tensor

    def __init__(self, convolutions: nn.Module, settings: Settings, inputs: int, classes: int):
        super().__init__()
        self.inputs = inputs
        self.classes = classes
        self.time_pool = settings.time_pool
        self.register_buffer("mean", torch.zeros(inputs, BANDS, 1))
        self.register_buffer("scale", torch.ones(inputs, BANDS, 1))
        self.convolutions = convolutions
        # One segment of zeros shows the size of their output; eval mode leaves BN unchanged.
        convolutions.eval()
        _, channels, bands, frames = convolutions(
            torch.zeros(1, inputs, BANDS, SEGMENT_FRAMES)
        ).shape
        convolutions.train()
        if self.time_pool:
            frames = 1
        self.classifier = classifier(channels * bands * frames, classes, settings.width)
        self.auxiliary = None
        if settings.aux_loss != "none":
            self.auxiliary = classifier(channels // inputs * bands, classes, settings.width)

    def normalise(self, segments: Tensor) -> Tensor:
        return (segments.float() - self.mean) * self.scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map normalised (batch, inputs, 128, 128) to logits and, in training, auxiliary logits."""
        x = x.to(memory_format=torch.channels_last)  # same values, faster convolutions
        embedding = self.convolutions(x)  # (batch, 192, frequency, time)
        pooled = embedding.mean(dim=3) if self.time_pool else embedding
        logits = self.classifier(pooled.flatten(1))  # rows 11-14
        if self.auxiliary is None or not self.training:
            return logits, None
        long_embedding = embedding.chunk(self.inputs, dim=1)[0]  # S_long's 192 / inputs channels
        return logits, self.auxiliary(long_embedding.mean(dim=3).flatten(1))  # figure 4

    @torch.no_grad()
    def logits(self, segments: Tensor) -> Tensor:
        """Map segments in dB to (batch, classes), in eval mode and in float32 on every device."""
        modes = {layer: layer.training for layer in self.modules()}  # frozen layers have their own
        self.eval()
        logits, _ = self(self.normalise(segments))
        for layer, was_training in modes.items():
            layer.training = was_training
        return logits

    def scores(self, segments: Tensor) -> Tensor:
        return self.logits(segments).sigmoid()


def build(settings: Settings, inputs: int, classes: int, domains: int = 1) -> Network:
    """Build the network, for training and for loading alike. `domains` is the number
    of training devices or cities, for a head of your own."""
    convolutions = table_one(inputs, settings.width)
    return Network(convolutions, settings, inputs, classes)


def compute_clip_score(segment_scores: np.ndarray) -> np.ndarray:
    """Average (segments, classes) sigmoids into (classes,) scores (section III-C)."""
    return segment_scores.mean(axis=0)


def count_parameters(model: Network) -> int:
    """Count the parameters, except those of the auxiliary classifier, which only training uses."""
    return sum(
        p.numel() for name, p in model.named_parameters() if not name.startswith("auxiliary.")
    )


def count_multiply_adds(model: Network) -> int:
    """Count the multiply-adds for one segment. The model must be on the CPU."""
    # The counter misses the fused kernels of attention and LSTM, so they are disabled, and it has
    # no formula for nn.Bilinear, so it gets one.
    formulas = {torch.ops.aten._trilinear: count_bilinear_flops}
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None):
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            model.scores(torch.zeros(1, model.inputs, BANDS, SEGMENT_FRAMES))
    torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)
    return counter.get_total_flops() // 2


def count_bilinear_flops(x_shape: torch.Size, weight_shape: torch.Size, *_: Any, **__: Any) -> int:
    outputs, x_size, y_size = weight_shape
    return 2 * x_shape[0] * outputs * (x_size + 1) * y_size
