"""Section VII. Logits and soft targets are (batch, classes); each loss is the mean over both."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def bce_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits.float(), targets.float())


def defocus_loss(logits: Tensor, targets: Tensor, alpha: float) -> Tensor:
    """Apply equation 6, -exp(alpha p) log p, to each class's presence and to its absence."""
    logits = logits.float()
    p = logits.sigmoid()
    present = -torch.exp(alpha * p) * F.logsigmoid(logits)
    absent = -torch.exp(alpha * (1 - p)) * F.logsigmoid(-logits)
    return (targets * present + (1 - targets) * absent).mean()


def rce_loss(logits: Tensor, targets: Tensor, alpha: float) -> Tensor:
    """Apply equation 8. It has no lower bound, so values below -100 are normal."""
    reverse = -bce_loss(logits, 1 - targets)  # equation 7: y log(1 - p) + (1 - y) log p
    return (1 - alpha) * bce_loss(logits, targets) + alpha * reverse


# The values of Settings.aux_loss, besides "none".
AUXILIARY: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "defocus": defocus_loss,
    "rce": rce_loss,
}
