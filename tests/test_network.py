import pytest
import torch
from peers import TableOne
from torch.testing import assert_close

import losses
import models
from systems import Settings


def build_network(inputs, classes, width=1.0, auxiliary=False):
    settings = Settings(width=width, aux_loss="rce" if auxiliary else "none")
    return models.build(settings, inputs, classes)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("inputs, count", [(1, 13_724_250), (2, 13_288_794), (3, 13_143_642)])
def test_parameter_counts(inputs, count):
    assert sum(p.numel() for p in build_network(inputs, 10).parameters()) == count


@pytest.mark.parametrize("inputs", [1, 2, 3])
def test_network_equals_the_plain_sequential(inputs):
    plain = TableOne(inputs, inputs > 1, filters=6, units=32).double()
    ours = build_network(inputs, 10, 0.125, inputs > 1).double()
    with torch.no_grad():
        for theirs, mine in zip(plain.parameters(), ours.parameters(), strict=True):
            mine.copy_(theirs.normal_(0, 0.3))  # about half of the BN scales are negative
    x, target = torch.randn(4, inputs, 128, 128).double(), torch.randn(4, 10).double()
    outputs = [[out for out in model(x) if out is not None] for model in (plain, ours)]
    assert_close(*outputs)
    for output in outputs:
        sum((out * target).sum() for out in output).backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (plain, ours)))
    assert_close(*([b for n, b in m.named_buffers() if "running" in n] for m in (plain, ours)))
    assert_close(plain.eval()(x)[0], ours.eval()(x)[0])


@pytest.mark.parametrize("inputs", [2, 3])
def test_auxiliary_loss_reaches_only_the_filters_of_s_long(inputs):
    model = build_network(inputs, 10, 0.125, auxiliary=True)
    losses.rce_loss(model(torch.randn(4, inputs, 128, 128))[1], torch.rand(4, 10), 1).backward()
    for block in model.convolutions:
        s_long, *others = block.conv.weight.grad.chunk(inputs)
        assert s_long.any() and not torch.cat(others).any()


def test_auxiliary_classifier_averages_over_time():
    model, captured = build_network(2, 10, 0.125, auxiliary=True), []
    model.auxiliary.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    stripes = torch.randn(4, 2, 128, 1).expand(-1, -1, -1, 128)  # vary with frequency alone
    model.convolutions.register_forward_hook(lambda _, __, out: captured.append(out))
    model(stripes)
    embedding, auxiliary_input = captured
    assert_close(auxiliary_input, embedding[:, :12].mean(dim=-1).flatten(1))
    assert not torch.allclose(auxiliary_input, embedding[:, :12].mean(dim=-2).flatten(1))


@pytest.mark.parametrize("alpha", [0, 0.25, 0.5, 1])
def test_losses_and_gradients_match_their_formulas(alpha):
    x, y = torch.linspace(-5, 5, 60).view(6, 10).requires_grad_(), torch.rand(6, 10)
    p, q = x.detach().sigmoid(), (-x.detach()).sigmoid()
    rce, defocus = losses.rce_loss(x, y, alpha), losses.defocus_loss(x, y, alpha)
    bce, reverse = -y * p.log() - (1 - y) * q.log(), y * q.log() + (1 - y) * p.log()
    assert_close(rce, ((1 - alpha) * bce + alpha * reverse).mean())
    assert_close(torch.autograd.grad(rce, x)[0] * 60, (1 - 2 * alpha) * p + alpha - y)
    present, absent = y * (alpha * p).exp(), (1 - y) * (alpha * q).exp()
    assert_close(defocus, -(present * p.log() + absent * q.log()).mean())
    slope = absent * p * (1 + alpha * q * q.log()) - present * q * (1 + alpha * p * p.log())
    assert_close(torch.autograd.grad(defocus, x)[0] * 60, slope)


@pytest.mark.parametrize("name", losses.AUXILIARY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_losses_stay_finite_at_huge_logits(name, dtype):
    x = torch.tensor([[1e4, -1e4]] * 3, dtype=dtype, requires_grad=True)
    loss = losses.AUXILIARY[name](x.float(), torch.tensor([[0, 0], [1, 1], [0.3, 0.3]]), 1.0)
    loss.backward()
    assert loss.isfinite() and x.grad.isfinite().all()


def test_rce_is_not_clamped():
    assert losses.rce_loss(torch.tensor([[500.0]]), torch.ones(1, 1), 1) == -500


@pytest.mark.parametrize("training", [True, False])
def test_scoring_leaves_the_mode_and_the_statistics_alone(training):
    model, x = (
        build_network(2, 3, 0.125, auxiliary=True).train(training),
        torch.randn(2, 2, 128, 128),
    )
    before = {name: value.clone() for name, value in model.state_dict().items()}
    scores = model.scores(x)
    assert all(module.training == training for module in model.modules())
    assert_close(model.state_dict(), before)
    assert_close(scores, model.eval()(x)[0].sigmoid())


def test_time_pooling_leaves_about_a_sixth_of_the_parameters():
    model = models.build(Settings(time_pool=True), 2, 10)
    assert sum(p.numel() for p in model.parameters()) == 13_288_794 - 192 * 8 * 7 * 1024


class SequenceLayer(torch.nn.Module):
    """Apply `layer` to the input as a sequence of 128 vectors, and return one value."""

    def __init__(self, layer, argument_count):
        super().__init__()
        self.layer, self.argument_count = layer, argument_count

    def forward(self, x):
        output = self.layer(*[x[:, 0]] * self.argument_count)
        return (output[0] if isinstance(output, tuple) else output)[:, None, :1, :1]


ENCODER_LAYER = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
ATTENTION_COUNT = 4 * 128**3 + 2 * 128**3  # four projections, then QK and AV


@pytest.mark.parametrize(
    "layer, argument_count, expected",
    [
        (torch.nn.TransformerEncoder(ENCODER_LAYER, 4), 1, 4 * (ATTENTION_COUNT + 4 * 128**3)),
        (torch.nn.MultiheadAttention(128, 4, batch_first=True), 3, ATTENTION_COUNT),
        (torch.nn.LSTM(128, 32, batch_first=True), 1, 128 * 4 * 32 * (128 + 32)),
        (torch.nn.GRU(128, 32, batch_first=True), 1, 128 * 3 * 32 * (128 + 32)),
        (torch.nn.Bilinear(128, 128, 3), 2, 128 * 3 * (128 * 128 + 128)),
    ],
)
def test_multiply_adds_of_stock_layers(layer, argument_count, expected):
    model = models.Network(SequenceLayer(layer, argument_count), Settings(width=0.001), 1, 2)
    assert models.count_multiply_adds(model) == expected + 4  # the classifier has 1 + 1 + 2
