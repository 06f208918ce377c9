"""A resumed run equals an uninterrupted one, or no checkpoint is written."""

import ast
import re
from pathlib import Path

import pytest
import torch
from conftest import (
    AS_TRAINED,
    FIRST_RUN,
    call_at_epoch_start,
    edit,
    find_run,
    fit,
    insert_before,
    interrupt_fit,
    make_tau,
    read_record,
    read_scores,
    read_weights,
    simulate_full_disk,
    wrap_function,
)
from numpy.testing import assert_array_equal
from torch.testing import assert_close

LOOP_HEADER = "for epoch in resume_epochs("


def assert_resumes_exactly(system, *options, **keywords):
    """Return the standard output of the uninterrupted run and of the resumed one."""
    uninterrupted = fit(system, "--epochs=4", *options, "--runs=uninterrupted", **keywords)
    interrupt_fit(2, system, "--epochs=4", *options, **keywords)
    resumed = fit(system, "--epochs=4", *options, **keywords)
    assert "resuming after epoch 2" in resumed.stderr
    expected = read_weights(find_run(system, "uninterrupted"))
    assert_close(read_weights(find_run(system)), expected, rtol=0, atol=0)
    return uninterrupted.stdout, resumed.stdout


def test_run_with_dropout_and_averaged_weights_resumes_exactly(toy, fork):
    script = fork / "train.py"
    wrap_function(
        script, "mixup", "original(torch.dropout(args[0], 0.1, args[0].ndim > 2), *args[1:])"
    )
    insert_before(script, "scaler = ", "average = torch.optim.swa_utils.AveragedModel(model)")
    insert_before(script, "scaler.update()", "average.update_parameters(model)")
    insert_before(script, "return model\n", "model = average.module")
    assert_resumes_exactly("X3", root=fork)
    files = {path.name for path in find_run("X3").iterdir()}
    assert files == {"model.pt", "run.json", "scores.npz", "source"}


@pytest.mark.parametrize(
    "scheduler, precision",
    [
        ("StepLR(optimizer, 4, numpy.float64(0.7))", "fp32"),
        ("OneCycleLR(optimizer, 0.01, 17)", "fp16"),
    ],
)
def test_any_scheduler_resumes_exactly(scheduler, precision):
    make_tau(Path("toy"), 4, seconds=0.3)
    setup = f"""
import numpy
from torch.optim import lr_scheduler
lr_scheduler.LambdaLR = lambda optimizer, _: lr_scheduler.{scheduler}
"""
    options = ["--batch-size=2", "--width=0.02", f"--precision={precision}"]
    assert_resumes_exactly("34", *options, setup=setup)
    assert len({epoch["lr"] for epoch in read_record(find_run())["history"]}) > 1


def test_checkpoint_waits_for_its_interval(toy):
    setup = """
import time
offset = [0]
time.monotonic = time.perf_counter = lambda clock=time.monotonic: clock() + offset[0]
"""
    setup += call_at_epoch_start("offset[0] += 1000")  # 1000 seconds an epoch
    interrupt_fit(8, "1", "--epochs=9", "--save-every=2500", setup=setup)
    assert len(torch.load(find_run("1") / "checkpoint.pt", weights_only=True)["history"]) == 6


def test_model_variable_of_fit_can_be_renamed(toy, fork, expected_scores):
    text = (fork / "train.py").read_text()
    (node,) = [node for node in ast.parse(text).body if getattr(node, "name", "") == "fit"]
    source = ast.get_source_segment(text, node)
    edit(fork / "train.py", source, re.sub(r"(?<![.\w])model\b(?!=)", "renamed_model", source))
    interrupt_fit(2, "34", AS_TRAINED, root=fork)
    assert "resuming after epoch 2" in fit("34", AS_TRAINED, root=fork).stderr
    assert_array_equal(read_scores(FIRST_RUN), expected_scores)


VARIABLES = """from collections import Counter, defaultdict, deque
count, total, arrays, best = 0, torch.zeros(1), [], None
parameters, buffers = list(model.parameters()), list(model.buffers())
optimizers = [torch.optim.SGD(parameters[:2], 0.01, momentum=0.9)]
schedulers = {"sgd": (torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5),)}
generator, rngs = torch.Generator(), [np.random.default_rng(0), np.random.RandomState(0)]
recent, counts, curves = deque(maxlen=3), Counter(), defaultdict(list)
alias, gains, last_state = recent, np.ones(2, np.float32), model.state_dict()
get_count = lambda: count
group = optimizer.param_groups[0]
sums = {p: p.detach().clone() for p in parameters}
model.centre = torch.zeros(1)"""
UPDATES = """count += 1
total += 2
gains *= 1.1
arrays.append(np.float32(epoch) * gains)
optimizers[0].step()
schedulers["sgd"][0].step()
parameters[0].data.mul_(rngs[0].random() + rngs[1].rand())
buffers[2].add_(torch.rand(1, generator=generator))
recent.append(epoch)
counts.update(segments.labels)
curves["epoch"].append(epoch)
group["eps"] *= 10
model.centre = model.centre + 1
for p in parameters:
    sums[p] += p.detach()
if history:
    history[-1]["mine"] = np.float32(epoch)
if epoch == 0:
    first_loss = total_loss.item()
    best = optimizers[0]
    last_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.classifier[0].requires_grad_(False)
    model.classifier[1].momentum = 0.5"""
REPORT = """print(get_count(), total, repr(gains), arrays, alias, counts, curves)
print(best is optimizers[0], first_loss, model.centre, [x.sum() for x in sums.values()])
print(last_state["classifier.0.bias"], buffers[2] is model.convolutions[0].norm.running_mean)"""


def test_variables_directly_above_the_loop_are_restored(toy, fork):
    edit(fork / "train.py", "SHORT_RUN_STEPS = 200", "SHORT_RUN_STEPS = 0")
    insert_before(fork / "train.py", LOOP_HEADER, VARIABLES)
    insert_before(fork / "train.py", "scaler.update()", UPDATES)
    insert_before(fork / "train.py", "return model\n", REPORT)
    expected, actual = assert_resumes_exactly("1", "--no-table", root=fork)
    assert actual == expected and expected.startswith("4 tensor([8.])")


@pytest.mark.parametrize(
    "code",
    ["mine = iter(range(99))", "mine = [{'a': __import__('types').SimpleNamespace(count=0)}]"],
)
def test_variable_with_unknown_state_turns_checkpoints_off(toy, fork, code):
    insert_before(fork / "train.py", LOOP_HEADER, code)
    stderr = interrupt_fit(1, "1", root=fork).stderr
    assert stderr.count("`mine") == 1 and stderr.index("`mine") < stderr.index("epoch   1")
    assert not list(Path("runs").rglob("checkpoint.pt"))


def test_object_created_during_training_keeps_the_earlier_checkpoint(toy, fork):
    insert_before(fork / "train.py", LOOP_HEADER, "mine = None")
    code = "if epoch == 1:\n    mine = torch.optim.SGD(model.parameters())"
    insert_before(fork / "train.py", "scaler.update()", code)
    assert interrupt_fit(3, "1", "--epochs=4", root=fork).stderr.count("`mine`") == 1
    assert "resuming after epoch 1" in fit("1", "--epochs=4", root=fork).stderr


def test_second_call_of_fit_trains_and_leaves_no_checkpoint_of_the_first(toy, fork):
    insert_before(fork / "train.py", "runs.save_result(", "fit(settings, segments, run, options)")
    setup = simulate_full_disk("model.pt")
    stderr = fit("1", "--save-every=0", root=fork, setup=setup, error="disk is full").stderr
    assert "epoch   4" in stderr and not list(Path("runs").rglob("checkpoint.pt"))
