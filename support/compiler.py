"""Compile the training step for a GPU. This changes the speed and the rounding, not the method."""

import copy
import os
import shutil
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from support.devices import Hardware
from support.utils import log

MIN_STEP_COUNT = 5000  # A shorter run saves less time than compilation takes.
MAX_GRAPH_COUNT = 4  # Each value of an integer that changes between steps records a CUDA graph.


def compile_step(
    function: Callable, model: nn.Module, hardware: Hardware, step_count: int
) -> Callable:
    """Return `function` compiled to CUDA graphs, or unchanged for a CPU, --eager or a short run."""
    if hardware.device.type != "cuda" or hardware.eager or step_count < MIN_STEP_COUNT:
        return function
    # AMD GPUs also report major version 9.
    is_hopper = not torch.version.hip and torch.cuda.get_device_capability(hardware.device)[0] == 9
    return CompiledStep(function, model, should_rewrite=is_hopper and hardware.precision != "fp32")


class CompiledStep:
    """Each call is one real step, so counters and generators in `function` advance as usual."""

    def __init__(self, function: Callable, model: nn.Module, should_rewrite: bool):
        self.function = function
        self.model = model
        self.should_rewrite = should_rewrite
        self.parameters = list(model.parameters())
        self.compiled_function: Callable | None = None
        self.rewritten_blocks: list[nn.Module] = []
        self.call_count = 0
        self.has_failed = False

    def __call__(self, *arguments: Any) -> Any:
        self.call_count += 1
        # The first call is eager. It resolves lazy imports, which torch.compile cannot trace, and
        # gives an error in `function` its ordinary traceback.
        if self.call_count == 1 or self.has_failed:
            return self.function(*arguments)
        try:
            return self.call_compiled(arguments)
        except Exception as error:
            reason = describe_failure(error)
        self.has_failed = True
        for block in self.rewritten_blocks:
            del block.forward
        losses = self.function(*arguments)  # Raises again unless the compiler was the cause.
        log(f"warning: torch.compile failed, so training continues as with --eager ({reason})")
        return losses

    def call_compiled(self, arguments: tuple) -> Any:
        # Replaying a CUDA graph overwrites its previous outputs, so copy those that may outlive a
        # step: the losses, and any gradients that zero_grad() has not released (accumulation).
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        function = self.compiled_function or self.compile_and_call
        return tree_map_only(Tensor, Tensor.clone, function(*arguments))

    def compile_and_call(self, *arguments: Any) -> Any:
        from torch._functorch import config as autograd_config
        from torch._inductor import config as inductor_config

        start_time = time.perf_counter()
        autograd_config.force_non_lazy_backward_lowering = True  # Fail here, not in backward().
        autograd_config.backward_pass_autocast = "off"  # fit calls backward() outside autocast.
        inductor_config.triton.cudagraph_dynamic_shape_rerecord_limit = MAX_GRAPH_COUNT
        torch.compiler.reset()  # Release the graphs of earlier runs; the disk cache remains.
        if self.should_rewrite:
            self.rewritten_blocks = rewrite_blocks(self.model)
        self.compiled_function = torch.compile(self.function, mode="reduce-overhead")
        losses = self.compiled_function(*arguments)
        log(f"compiled in {time.perf_counter() - start_time:.0f} s")
        return losses


def describe_failure(error: Exception) -> str:
    """Return the first line of the underlying exception, and any missing build dependency."""
    error = getattr(error, "inner_exception", error)
    reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        reason += "; gcc is not installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        reason += "; Python.h is not installed"
    return reason


def rewrite_blocks(model: nn.Module) -> list[nn.Module]:
    """Install `run_rewritten_block` in each module that it is equivalent to, and return those."""
    with torch.random.fork_rng(devices=[]):
        blocks = [block for block in model.modules() if is_rewrite_equivalent(block)]
    for block in blocks:
        block.forward = partial(run_rewritten_block, block)
    return blocks


def is_rewrite_equivalent(block: Any) -> bool:
    """Compare outputs, gradients and BN statistics with the block's own forward(), in float64."""
    if not all(hasattr(block, name) for name in ("conv", "norm", "pool")):
        return False
    results = []
    try:
        for forward in type(block).forward, run_rewritten_block:
            torch.default_generator.manual_seed(0)
            block_copy = copy.deepcopy(block).to("cpu", torch.float64).train()
            for parameter in block_copy.parameters():
                nn.init.normal_(parameter, std=10)  # Both signs, and beyond any usual clamp.
            x = torch.randn(16, block.conv.in_channels, 6, 8).double().requires_grad_()
            y = forward(block_copy, x)
            gradients = torch.autograd.grad(y.square().sum(), [x, *block_copy.parameters()])
            results.append([y, *gradients, *block_copy.buffers()])
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
    except Exception:  # An edited block can raise any exception.
        return False
    return True


def run_rewritten_block(block: Any, x: Tensor) -> Tensor:
    """Compute models.Block in a form that is faster on Hopper's tensor cores.

    The groups run as one block-diagonal convolution, with the input padded to a multiple of 8
    channels. Max pooling commutes with an increasing function, so once the sign of BN's scale is
    folded into the filters, BN's scale and shift can follow the pooling.
    """
    conv, norm = block.conv, block.norm
    if not norm.training or norm.momentum is None:
        return type(block).forward(block, x)
    sign = torch.where(norm.weight < 0, -1, 1)
    groups = (conv.weight.flatten(1) * sign[:, None]).chunk(conv.groups)
    weight = torch.block_diag(*groups).unflatten(1, (-1, 3, 3))
    padding = (0, 0, 0, 0, 0, -conv.in_channels % 8)
    y = F.conv2d(F.pad(x, padding), F.pad(weight, padding), padding=1)
    var, mean = torch.var_mean(y.to(weight.dtype), dim=(0, 2, 3), correction=0)  # before pooling
    with torch.no_grad():
        count = y.numel() // len(mean)
        norm.running_mean.lerp_(mean * sign, norm.momentum)
        norm.running_var.lerp_(var * count / (count - 1), norm.momentum)
        norm.num_batches_tracked.add_(1)
    scale = norm.weight * sign * (var + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return (block.pool(y) * scale[:, None, None] + shift[:, None, None]).relu().to(y.dtype)
