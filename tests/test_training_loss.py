"""Infer the monitored loss of a hand-written loop from what it backpropagates, or raise an error."""

import copy
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from stopwell import StopwellError, TorchAutoStopping

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")
GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(48, 6, generator=GENERATOR)
CLASSES = torch.randint(3, (48,), generator=GENERATOR)
TARGETS = torch.rand(48, 3, generator=GENERATOR)
FLAGS = (TARGETS > 0.5).float()
TEACHER = nn.Linear(6, 3).requires_grad_(False)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.auxiliary = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def predict_auxiliary(self):
        return self.auxiliary(self.body(INPUTS))


def train_model(compute_loss, validate, backward=lambda loss, model: loss.backward()):
    """Return the stopper and the model after a few steps. `compute_loss` gets the model's outputs and the model."""
    model = TwoHeads()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stopper = TorchAutoStopping(model, optimizer, lambda: validate(model(INPUTS)), max_steps=3, verbose=False)
    for inputs in stopper.batches([INPUTS]):
        optimizer.zero_grad()
        backward(compute_loss(model(inputs), model), model)
        optimizer.step()
    return stopper, model


def assert_monitored_loss(expected_loss, labels, stopper, model):
    expected = expected_loss(model(INPUTS) / stopper.temperature, labels).item()
    assert stopper.outcome.best_value == pytest.approx(expected, rel=1e-4)


LOSSES = [
    (F.mse_loss, TARGETS),
    (F.l1_loss, TARGETS),
    (nn.HuberLoss(delta=0.3), TARGETS),
    (F.poisson_nll_loss, TARGETS),
    (F.binary_cross_entropy_with_logits, FLAGS),
    (nn.BCEWithLogitsLoss(weight=torch.tensor([1.0, 2.0, 5.0])), FLAGS),
    (F.cross_entropy, CLASSES),
    (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.2), CLASSES),
]


@given(
    losses=st.lists(st.sampled_from(LOSSES), min_size=3, max_size=3),
    order=st.sampled_from(list(permutations(range(3)))),
    auxiliary_weight=st.sampled_from([0, 0.1, 10, -1]),
    scale=st.sampled_from([0.25, 1, 3]),
    as_numpy=st.booleans(),
)
@pytest.mark.slow
def test_inferred_loss_is_the_term_of_the_validated_head(losses, order, auxiliary_weight, scale, as_numpy):
    def compute_loss(outputs, model):
        arguments = [outputs, model.predict_auxiliary(), outputs]
        terms = {index: losses[index][0](arguments[index], losses[index][1].clone()) for index in order}
        return scale * (terms[0] + auxiliary_weight * terms[1])  # the third is only logged

    main_loss, labels = losses[0]
    stopper, model = train_model(compute_loss, lambda outputs: (outputs.numpy() if as_numpy else outputs, labels))
    assert_monitored_loss(main_loss, labels, stopper, model)


def compute_dice(outputs, labels):
    return 1 - (outputs.softmax(1) * F.one_hot(labels, 3)).mean()


def compute_distillation_loss(outputs, model):
    soft_targets = TEACHER(INPUTS).softmax(1)
    return 0.1 * F.cross_entropy(outputs, CLASSES) - (soft_targets * outputs.log_softmax(1)).mean()


def accumulate_with_iadd(outputs, model):
    loss = F.cross_entropy(outputs, CLASSES)
    loss += 0.4 * F.cross_entropy(model.predict_auxiliary(), CLASSES)
    loss /= 4
    return loss


CLASSIFIER_LOOPS = {
    "weight decay": lambda outputs, model: (
        F.cross_entropy(outputs, CLASSES) + sum(parameter.square().sum() for parameter in model.parameters())
    ),
    "mixup": lambda outputs, _: (
        0.7 * F.cross_entropy(outputs, CLASSES) + 0.3 * F.cross_entropy(outputs, CLASSES.flip(0))
    ),
    "soft labels": lambda outputs, _: F.cross_entropy(outputs, TARGETS.softmax(1)),
    "label smoothing": lambda outputs, _: F.cross_entropy(outputs, CLASSES, label_smoothing=0.1),
    "log-probabilities": lambda outputs, _: F.nll_loss(outputs.log_softmax(1), CLASSES),
    "summed": lambda outputs, _: F.cross_entropy(outputs, CLASSES, reduction="sum") / (CLASSES >= 0).sum(),
    "unreduced": lambda outputs, _: F.cross_entropy(outputs, CLASSES, reduction="none").mean(),
    "distillation by hand": compute_distillation_loss,
    "distillation of logits": lambda outputs, _: (
        F.cross_entropy(outputs, CLASSES) + F.mse_loss(outputs, TEACHER(INPUTS))
    ),
    "penalty on logits": lambda outputs, _: F.cross_entropy(outputs, CLASSES) + outputs.logsumexp(1).square().mean(),
    "in-place sum": accumulate_with_iadd,
}


@pytest.mark.parametrize("name", CLASSIFIER_LOOPS)
def test_classifier_loop_monitors_calibrated_cross_entropy(name):
    stopper, model = train_model(CLASSIFIER_LOOPS[name], lambda outputs: (outputs, CLASSES))
    assert stopper.temperature != 1
    assert_monitored_loss(F.cross_entropy, CLASSES, stopper, model)


REGRESSION_LOOPS = {
    "labels first": lambda outputs, _: nn.MSELoss()(TARGETS, outputs),
    "root": lambda outputs, _: F.mse_loss(outputs, TARGETS).sqrt(),
    "masked": lambda outputs, _: F.mse_loss(outputs * FLAGS, TARGETS * FLAGS),
    "two samples": lambda outputs, model: F.mse_loss((outputs + model(INPUTS)) / 2, TARGETS),
    "sample weights": lambda outputs, _: F.mse_loss(outputs, TARGETS, weight=1 + FLAGS),
}


@pytest.mark.parametrize("name", REGRESSION_LOOPS)
def test_regression_loop_monitors_squared_error(name):
    assert_monitored_loss(F.mse_loss, TARGETS, *train_model(REGRESSION_LOOPS[name], lambda outputs: (outputs, TARGETS)))


def test_loss_is_inferred_with_autograd_grad():
    def backward(loss, model):
        model.head.bias.grad = torch.autograd.grad(loss, model.head.bias)[0]

    stopper, model = train_model(
        lambda outputs, _: F.l1_loss(outputs, TARGETS), lambda outputs: (outputs, TARGETS), backward
    )
    assert_monitored_loss(F.l1_loss, TARGETS, stopper, model)


class LossModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second):
        return self.function(first, second)


COMPOSITE_LOSSES = {
    "dice": (lambda outputs, labels: F.cross_entropy(outputs, labels) + compute_dice(outputs, labels), CLASSES),
    "two functions": (lambda outputs, labels: F.mse_loss(outputs, labels) + F.l1_loss(outputs, labels), TARGETS),
    "transformed": (lambda outputs, labels: F.mse_loss(outputs.sigmoid().log1p(), labels.log1p()), TARGETS),
    "nested": (
        lambda outputs, labels: LossModule(compute_dice)(outputs, labels) + F.cross_entropy(outputs, labels),
        CLASSES,
    ),
    "encoded labels": (
        lambda outputs, labels: F.binary_cross_entropy_with_logits(outputs, torch.eye(3)[labels]),
        CLASSES,
    ),
    "one-hot": (
        lambda outputs, labels: F.cross_entropy(outputs, labels) + F.mse_loss(outputs, F.one_hot(labels, 3).float()),
        CLASSES,
    ),
}


@pytest.mark.parametrize("name", COMPOSITE_LOSSES)
def test_composite_loss_needs_a_module_or_a_returned_value(name):
    function, labels = COMPOSITE_LOSSES[name]
    module = LossModule(function)
    stopper, model = train_model(lambda outputs, _: module(outputs, labels), lambda outputs: (outputs, labels))
    assert_monitored_loss(function, labels, stopper, model)
    with pytest.raises(StopwellError, match="return that loss"):
        train_model(lambda outputs, _: function(outputs, labels), lambda outputs: (outputs, labels))
    stopper, model = train_model(
        lambda outputs, _: function(outputs, labels), lambda outputs: function(outputs, labels)
    )
    assert_monitored_loss(function, labels, stopper, model)


def test_loss_module_with_output_dependent_weights_is_monitored():
    def compute_focal_loss(outputs, labels):
        return F.binary_cross_entropy_with_logits(outputs, labels, (outputs.detach().sigmoid() - labels).square())

    module = LossModule(compute_focal_loss)
    stopper, model = train_model(lambda outputs, _: module(outputs, FLAGS), lambda outputs: (outputs, FLAGS))
    assert_monitored_loss(compute_focal_loss, FLAGS, stopper, model)


REJECTED_LOOPS = {
    "several losses: mse_loss, l1_loss": (
        lambda outputs, _: F.mse_loss(outputs, TARGETS) + F.l1_loss(outputs, FLAGS),
        lambda outputs: (outputs, TARGETS),
    ),
    "trains other outputs on l1_loss": (
        lambda outputs, model: (outputs - TARGETS).square().mean() + F.l1_loss(model.predict_auxiliary(), FLAGS),
        lambda outputs: (outputs, TARGETS),
    ),
    "maximises mse_loss": (lambda outputs, _: -F.mse_loss(outputs, TARGETS), lambda outputs: (outputs, TARGETS)),
    "weights the rows": (
        lambda outputs, _: (F.mse_loss(outputs, TARGETS, reduction="none").mean(1) * (1 + CLASSES)).sum(),
        lambda outputs: (outputs, TARGETS),
    ),
    r"shape \(48, 1\) and labels of shape \(48,\)": (
        lambda outputs, _: F.mse_loss(outputs[:, :1], TARGETS[:, 0]),
        lambda outputs: (outputs[:, :1], TARGETS[:, 0]),
    ),
    "needs log-probabilities": (lambda outputs, _: F.nll_loss(outputs, CLASSES), lambda outputs: (outputs, CLASSES)),
    "through softmax": (
        lambda outputs, _: F.cross_entropy(outputs, CLASSES),
        lambda outputs: (outputs.softmax(1), CLASSES),
    ),
    "through sigmoid": (
        lambda outputs, _: F.binary_cross_entropy_with_logits(outputs, FLAGS),
        lambda outputs: (outputs.sigmoid(), FLAGS),
    ),
    "applies exp before": (lambda outputs, _: F.l1_loss(outputs.exp(), TARGETS), lambda outputs: (outputs, TARGETS)),
    "applies add, mul before": (
        lambda outputs, _: F.l1_loss(3 * outputs + 1, TARGETS),
        lambda outputs: (outputs, TARGETS),
    ),
    "a shift by one position": (
        lambda outputs, _: F.cross_entropy(
            outputs.view(4, 12, 3)[:, :-1].flatten(0, 1), CLASSES.view(4, 12)[:, 1:].flatten()
        ),
        lambda outputs: (outputs.view(4, 12, 3), CLASSES.view(4, 12)),
    ),
}


@pytest.mark.parametrize("message", REJECTED_LOOPS)
def test_unreproducible_loss_is_rejected_with_its_cause(message):
    with pytest.raises(StopwellError, match=message):
        train_model(*REJECTED_LOOPS[message])


@pytest.mark.parametrize("transposes", [False, True])
def test_ambiguous_class_axis_follows_training(transposes):
    labels = CLASSES.view(16, 3)

    def compute_loss(outputs, labels):
        outputs = outputs.view(16, 3, 3)
        return F.cross_entropy(outputs.transpose(1, 2) if transposes else outputs, labels)

    stopper, model = train_model(
        lambda outputs, _: compute_loss(outputs, labels), lambda outputs: (outputs.view(16, 3, 3), labels)
    )
    assert_monitored_loss(compute_loss, labels, stopper, model)


def test_loss_is_inferred_across_accumulated_batches():
    model = TwoHeads()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stopper = TorchAutoStopping(model, optimizer, lambda: (model(INPUTS), TARGETS), max_steps=2, verbose=False)
    losses = []
    for index in stopper.batches(range(3)):
        if index > 0:
            losses.append(F.l1_loss(model(INPUTS), TARGETS))
        if index == 2:
            torch.stack(losses).mean().backward()
            optimizer.step()
            losses.clear()
    assert_monitored_loss(F.l1_loss, TARGETS, stopper, model)


def test_parameters_outside_the_model_are_restored():
    model = TwoHeads()
    head = copy.deepcopy(model.head)
    optimizer = torch.optim.SGD([*model.body.parameters(), *head.parameters()], 0.5)

    def validate():
        return head(model.body(INPUTS)), -TARGETS  # it gets worse, so an early check is the best

    stopper = TorchAutoStopping(model.body, optimizer, validate, max_steps=45, verbose=False)
    for _ in stopper.batches([0]):
        optimizer.zero_grad()
        F.mse_loss(head(model.body(INPUTS)), TARGETS + 0.1 * stopper.state_dict()["pace"]["step"]).backward()
        optimizer.step()
    assert stopper.outcome.best_step == 20
    assert stopper.curve[0]["valid_loss"] == pytest.approx(F.mse_loss(*validate()).item(), rel=1e-5)
