"""The compiled step: traced on the CPU, and replayed as CUDA graphs where there is a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import make_tau
from peers import TableOne
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import losses
import models
import train
from support import compiler, devices
from support.cli import Options
from systems import SYSTEMS, Settings

SETTINGS = replace(SYSTEMS["34"], width=0.06, epochs=2, batch_size=2, lr=1e-3, precision="fp32")
TORCH_COMPILE = torch.compile
HAS_GPU = devices.select_device(None).type == "cuda"
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="requires a CUDA GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def segments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return train.load_segments(str(make_tau(tmp_path / "toy", 8)), SETTINGS, Options(device="cpu"))


@pytest.fixture
def tracing_backend():
    """A torch.compile backend that records each graph and runs it unchanged."""

    def backend(graph, example_inputs):
        def run_graph(*inputs):
            backend.call_count += 1
            return graph.forward(*inputs)

        backend.graph_sources.append(graph.code)
        return run_graph

    backend.graph_sources, backend.call_count = [], 0
    return backend


# Each edit patches train.py as a user might. A fixed recording of the step would ignore it.
def add_clipping(patch):
    def step(scaler, optimizer, original_step=torch.amp.GradScaler.step):
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        original_step(scaler, optimizer)

    patch.setattr(torch.amp.GradScaler, "step", step)


def add_accumulation(patch):
    """Call zero_grad() before batches 1, 3, 5, ... and step() after batches 2, 4, 6, ..."""
    state = SimpleNamespace(batch_count=0)

    def zero_grad(optimizer, original_zero_grad=torch.optim.Adam.zero_grad):
        state.batch_count += 1
        if state.batch_count % 2 == 1:
            original_zero_grad(optimizer)

    def skip_on_odd_batches(method):
        return lambda *arguments: None if state.batch_count % 2 else method(*arguments)

    patch.setattr(torch.optim.Adam, "zero_grad", zero_grad)
    for name in "step", "update":
        method = getattr(torch.amp.GradScaler, name)
        patch.setattr(torch.amp.GradScaler, name, skip_on_odd_batches(method))


def scale_loss(patch, get_factor):
    def batch_losses(*arguments, original_batch_losses=train.batch_losses):
        named_losses = original_batch_losses(*arguments)
        return named_losses | {"loss": named_losses["loss"] * get_factor()}

    patch.setattr(train, "batch_losses", batch_losses)


def add_numpy_draw(patch):
    rng = np.random.default_rng(0)
    scale_loss(patch, lambda: int(rng.integers(3)))


def add_step_counter(patch):
    step_count = 0

    def get_factor():
        nonlocal step_count
        step_count += 1
        return step_count % 3

    scale_loss(patch, get_factor)


def run_fit(settings, segments, compile_step, edit=None):
    """Train with this `compile_step`, and return the state_dict and the main loss of each step."""
    step_losses = []

    def compile_and_record(*arguments):
        step = compile_step(*arguments)

        def run_step(*step_arguments):
            named_losses = step(*step_arguments)
            step_losses.append(named_losses["loss"].detach())  # Later replays must not change it.
            return named_losses

        return run_step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile_step", compile_and_record)
        patch.setattr(train, "SHORT_RUN_STEPS", 0)
        if edit:
            edit(patch)
        model = train.fit(settings, segments)
    return model.state_dict(), torch.stack(step_losses)


def skip_compilation(function, model, hardware, step_count):
    return function


def use_backend(monkeypatch, backend, should_rewrite=False, **options):
    """Return a `compile_step` that takes the GPU's code path with `backend` instead of Inductor."""
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: TORCH_COMPILE(function, backend=backend, **options)
    )
    return lambda function, model, *_: compiler.CompiledStep(function, model, should_rewrite)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("edit", [add_clipping, add_accumulation, add_numpy_draw, add_step_counter])
def test_traced_step_follows_edit(segments, monkeypatch, tracing_backend, capsys, edit):
    _, unedited_losses = run_fit(SETTINGS, segments, skip_compilation)
    expected = run_fit(SETTINGS, segments, skip_compilation, edit)
    actual = run_fit(SETTINGS, segments, use_backend(monkeypatch, tracing_backend), edit)
    assert tracing_backend.call_count >= 7 and "failed" not in capsys.readouterr().err
    assert_close(actual, expected, rtol=0, atol=0)
    assert not torch.equal(actual[1], unedited_losses)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_losses_and_accumulated_gradients_survive_buffer_reuse(segments, monkeypatch):
    outputs = []

    def run_with_buffer_reuse(*arguments):
        """Overwrite the previous step's losses and gradients, as a CUDA graph's replay does."""
        while outputs:
            outputs.pop().fill_(torch.nan)
        named_losses = train.batch_losses(*arguments)
        outputs.extend(loss.detach() for loss in named_losses.values())
        return named_losses

    def compile_step(function, model, *_):
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: outputs.append(gradient.detach()))
        return compiler.CompiledStep(function, model, should_rewrite=False)

    expected = run_fit(SETTINGS, segments, skip_compilation, add_accumulation)
    monkeypatch.setattr(torch, "compile", lambda function, **_: run_with_buffer_reuse)
    assert_close(run_fit(SETTINGS, segments, compile_step, add_accumulation), expected)


def test_rewritten_step_traces_as_one_graph(segments, monkeypatch, tracing_backend):
    settings = replace(SETTINGS, lr=1e-4, batch_size=8, epochs=4)
    _, expected_losses = run_fit(settings, segments, skip_compilation)
    compile_step = use_backend(monkeypatch, tracing_backend, should_rewrite=True, fullgraph=True)
    _, actual_losses = run_fit(settings, segments, compile_step)
    (graph_source,) = tracing_backend.graph_sources
    assert graph_source.count(".rsqrt()") == 5
    assert_close(actual_losses, expected_losses, rtol=0, atol=1e-3)


def test_failed_compilation_logs_reason_and_trains_eagerly(segments, monkeypatch, capsys):
    def failing_backend(graph, example_inputs):
        raise OSError("no such tool")

    expected = run_fit(SETTINGS, segments, skip_compilation)
    monkeypatch.setattr(compiler, "shutil", SimpleNamespace(which=lambda name: None))
    monkeypatch.setattr(compiler, "sysconfig", SimpleNamespace(get_path=lambda name: "missing"))
    compile_step = use_backend(monkeypatch, failing_backend, should_rewrite=True)
    assert_close(run_fit(SETTINGS, segments, compile_step), expected, rtol=0, atol=0)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "torch.compile" in line]
    assert "OSError: no such tool" in line and "gcc" in line and "Python.h" in line


@pytest.mark.parametrize(
    "device, eager, step_count", [("cpu", False, 5000), ("cuda", True, 5000), ("cuda", False, 4999)]
)
def test_cpu_eager_and_short_runs_are_not_compiled(device, eager, step_count):
    hardware = devices.Hardware(torch.device(device), "bf16", eager)
    assert compiler.compile_step(print, torch.nn.Identity(), hardware, step_count) is print


@pytest.mark.parametrize(
    "major_version, hip_version, precision, expected",
    [
        (9, None, "bf16", True),
        (9, None, "fp16", True),
        (9, None, "fp32", False),
        (9, "6.2", "bf16", False),
        (8, None, "bf16", False),
    ],
)
def test_rewrite_requires_hopper_and_mixed_precision(
    monkeypatch, major_version, hip_version, precision, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major_version, 0))
    monkeypatch.setattr(torch.version, "hip", hip_version)
    hardware = devices.Hardware(torch.device("cuda"), precision, False)
    step = compiler.compile_step(print, torch.nn.Identity(), hardware, compiler.MIN_STEP_COUNT)
    assert step.should_rewrite == expected


def build_network(input_count):
    settings = Settings(width=0.125, aux_loss="rce" if input_count > 1 else "none")
    return models.build(settings, input_count, 10)


def get_running_statistics(model):
    return [buffer for name, buffer in model.named_buffers() if "running" in name]


@pytest.mark.parametrize("input_count", [1, 2, 3])
def test_rewritten_network_equals_reference(input_count):
    reference = TableOne(input_count, input_count > 1, 6, 32).double()
    model = build_network(input_count).double()
    assert len(compiler.rewrite_blocks(model)) == 5
    with torch.no_grad():
        for expected, actual in zip(reference.parameters(), model.parameters(), strict=True):
            actual.copy_(expected.normal_(0, 0.3))  # About half of the BN scales are negative.
    x, target = torch.randn(4, input_count, 128, 128).double(), torch.randn(4, 10).double()
    results = []
    for network in reference, model:
        outputs = [output for output in network(x) if output is not None]
        sum((output * target).sum() for output in outputs).backward()
        gradients = [parameter.grad for parameter in network.parameters()]
        results.append([outputs, gradients, get_running_statistics(network), network.eval()(x)[0]])
    assert_close(*results)


@pytest.mark.parametrize("input_count", [2, 3])
def test_rewritten_auxiliary_loss_reaches_only_s_long_filters(input_count):
    model = build_network(input_count)
    assert len(compiler.rewrite_blocks(model)) == 5
    _, aux_logits = model(torch.randn(4, input_count, 128, 128))
    losses.rce_loss(aux_logits, torch.rand(4, 10), 1).backward()
    for block in model.convolutions:
        s_long, *others = block.conv.weight.grad.chunk(input_count)
        assert s_long.any() and not torch.cat(others).any()


EDITED_FORWARDS = {
    "gelu": lambda self, x: F.gelu(self.pool(self.norm(self.conv(x)))),
    "relu6": lambda self, x: F.relu6(self.pool(self.norm(self.conv(x)))),
    "dropout": lambda self, x: F.dropout(self.pool(self.norm(self.conv(x))).relu(), 0.05),
    "no norm": lambda self, x: self.pool(self.conv(x)).relu(),
    "detached": lambda self, x: self.pool(self.norm(self.conv(x.detach() + 0 * x))).relu(),
}


@pytest.mark.parametrize("name", EDITED_FORWARDS)
def test_edited_block_is_not_rewritten(monkeypatch, name):
    monkeypatch.setattr(models.Block, "forward", EDITED_FORWARDS[name])
    assert compiler.rewrite_blocks(build_network(2)) == []


def test_only_equivalent_blocks_are_rewritten():
    model = build_network(2)
    model.convolutions[1].conv.padding_mode = "reflect"
    rng_state = torch.get_rng_state()
    assert set(model.convolutions) - set(compiler.rewrite_blocks(model)) == {model.convolutions[1]}
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.fixture
def gpu_segments(segments, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Inductor's workers need the GPU.
    monkeypatch.setattr(compiler, "MIN_STEP_COUNT", 0)
    return train.load_segments("toy", SETTINGS, Options(device="cuda"))


@pytest.fixture
def replays(monkeypatch):
    """A list that gains one item for each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@requires_gpu
@pytest.mark.parametrize(
    "precision, edit", [("auto", None), ("fp16", add_clipping), ("fp32", add_numpy_draw)]
)
def test_losses_on_a_gpu_follow_eager_run(gpu_segments, replays, precision, edit):
    settings = replace(SETTINGS, precision=precision, epochs=40, batch_size=8)
    _, expected_losses = run_fit(settings, gpu_segments, skip_compilation, edit)
    _, actual_losses = run_fit(settings, gpu_segments, compiler.compile_step, edit)
    assert len(replays) >= 2 * 32  # The forward and backward graphs of 32 of the 40 steps.
    assert_close(actual_losses, expected_losses, rtol=0, atol=0.05)


@requires_gpu
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_accumulated_gradients_on_a_gpu_equal_eager_run(gpu_segments, replays, monkeypatch):
    def record_gradient(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = replace(SETTINGS, lr=0, epochs=6, batch_size=4)  # Both runs keep the same weights.
    gradients = []
    with register_optimizer_step_pre_hook(record_gradient):
        for compile_step in skip_compilation, compiler.compile_step:
            run_fit(settings, gpu_segments, compile_step, add_accumulation)
    expected, actual = torch.stack(gradients).chunk(2)
    assert len(replays) >= 2 * 8  # The forward and backward graphs of 8 of the 12 steps.
    assert ((actual - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
