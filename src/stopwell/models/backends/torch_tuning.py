"""The backend that fine-tunes an encoder. It stores only the weights that train, and the rest stay pretrained."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.features.embedding_projection import EmbeddingProjection
from stopwell.features.raw_inputs import RawInputFeatures
from stopwell.models.backends.base import LayerSummary, Steps
from stopwell.models.backends.sklearn import LinearBackend
from stopwell.models.backends.torch import NetworkInputs, TorchBackend
from stopwell.models.linear import EMBEDDINGS_L2, MAX_REGULARIZATION_STEPS, Linear
from stopwell.models.pretrained import FineTuned


class FineTunedModel(nn.Module):
    """The encoder of `projection` with a linear head. Its last `tuned_layer_count` layers train, or all for None."""

    def __init__(self, projection: EmbeddingProjection, tuned_layer_count: int | None, output_count: int) -> None:
        super().__init__()
        self.encoder = projection.embeddings.load_network()
        self.head = nn.Linear(projection.width, output_count)
        self.register_buffer("centre", torch.tensor(projection.centre), persistent=False)
        self.register_buffer("scale", torch.tensor(projection.axes), persistent=False)
        parameters_by_layer = self.encoder.group_parameters()
        if tuned_layer_count is not None:
            parameters_by_layer = parameters_by_layer[-tuned_layer_count:]
        for parameters in parameters_by_layer:
            for parameter in parameters:
                parameter.requires_grad_()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep batch norm on its pretrained statistics: those of small batches are too noisy."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.training = False
        return self

    def forward(self, raw_inputs: Sequence[object]) -> Tensor:
        embeddings = nn.functional.normalize(self.encoder(raw_inputs))
        return self.head((embeddings - self.centre) * self.scale)


def _count_trainable_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


class FineTuningBackend(TorchBackend):
    network: FineTunedModel

    @property
    def _features(self) -> RawInputFeatures:
        assert isinstance(self.spec.features, RawInputFeatures)
        return self.spec.features

    def _build_network(self) -> nn.Module:
        tuned_layer_count = self.spec.get_family(FineTuned).tuned_layer_count
        return FineTunedModel(self._features.projection, tuned_layer_count, self._features.task.outputs)

    def _prepare_batch(self, batch: Inputs, warps: np.ndarray | None = None) -> NetworkInputs:
        return batch.tolist()

    def _embed_inputs(self, inputs: Inputs) -> np.ndarray:
        projection = self._features.projection
        return projection.transform(pd.DataFrame({projection.column: inputs}))

    def warm_start(self, train: Steps, valid_inputs: Inputs, valid_labels: np.ndarray) -> None:
        """Fit the head on the frozen encoder. The gradients of a random head would damage the pretrained weights."""
        task = self._features.task
        linear = LinearBackend(replace(self.spec, network=Linear(l2=EMBEDDINGS_L2), features=self._features.frozen))
        train_embeddings = self._embed_inputs(train.inputs)
        valid_embeddings = self._embed_inputs(valid_inputs)

        best_loss = np.inf
        best_arrays = linear.arrays
        for step in range(MAX_REGULARIZATION_STEPS):
            linear.train(replace(train, first_step=step, inputs=train_embeddings))
            scores = task.compute_scores(linear.predict_batch(valid_embeddings))
            loss = task.compute_row_losses(scores, valid_labels).mean()
            if not loss < best_loss:  # also true of NaN
                break
            best_loss = loss
            best_arrays = linear.arrays
        self.load_weights({"head.weight": best_arrays["kernel"].T, "head.bias": best_arrays["bias"]})

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None: ...

    def export_weights(self) -> Arrays:
        parameters = self.network.named_parameters()
        return self.to_arrays({name: weight.detach().clone() for name, weight in parameters if weight.requires_grad})

    def summarize_layers(self) -> list[LayerSummary]:
        encoder = self.network.encoder
        head = self.network.head
        return [
            LayerSummary(type(encoder.model).__name__, (head.in_features,), _count_trainable_parameters(encoder)),
            LayerSummary("Linear", (head.out_features,), _count_trainable_parameters(head)),
        ]
