"""The user's ``torch.nn.Module`` or Keras model."""

import inspect
import math
from pathlib import Path
from typing import TYPE_CHECKING, cast

from stopwell.core.errors import SettingError, prefix_error_path
from stopwell.core.user_code import CODE_DIRECTORIES, ImportSpec, find_code
from stopwell.models import ESTIMATOR_LIBRARIES
from stopwell.models.family import ExperimentSettings, Sections
from stopwell.models.network import NeuralFamily

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import Backend, ModelSpec, NeuralBackend

NETWORK_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "keras", "tensorflow")
ESTIMATOR_HINT = "For a scikit-learn estimator, set `framework: sklearn`."


class UserNetwork(NeuralFamily, ImportSpec):
    """A network that `use` names. It is given dense rows."""

    @property
    def code_specs(self) -> list[ImportSpec]:
        return [self]

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        return {} if train.modality.is_visual else {"text": {"max_words": 5000}}

    def check_code(self, code_directory: Path, has_row_weights: bool) -> None:
        with prefix_error_path("network" if self.args else "model"):
            factory = self.load_callable(input_shape=None, inputs=None, outputs=None)
        libraries = find_code([self], code_directory).libraries
        if inspect.isclass(factory):
            is_estimator = hasattr(factory, "fit") and hasattr(factory, "get_params")
        else:
            is_estimator = libraries.isdisjoint(NETWORK_LIBRARIES) and not libraries.isdisjoint(ESTIMATOR_LIBRARIES)
        if is_estimator:
            raise SettingError(f"{self.use} is not a network. {ESTIMATOR_HINT}", "model")

    def instantiate[T](self, base_class: type[T], input_shape: tuple[int, ...], output_count: int) -> T:
        """Return the network that maps rows of `input_shape` to `output_count` outputs.

        Only a subclass of `base_class` or a function in the study's custom/ is called, so that an untrusted record
        cannot name any other callable.
        """
        arguments = {"input_shape": input_shape, "inputs": math.prod(input_shape), "outputs": output_count}
        factory = self.load_callable(**arguments)
        if inspect.isfunction(factory):
            is_allowed = any(map(Path(inspect.getfile(factory)).is_relative_to, CODE_DIRECTORIES))
        else:
            is_allowed = inspect.isclass(factory) and issubclass(factory, base_class)
        network = self.call(**arguments) if is_allowed else None
        if not isinstance(network, base_class):
            expected = f"{base_class.__module__.partition('.')[0]} {base_class.__name__}"
            raise SettingError(
                f"{self.use} must be a {expected}, or a function in custom/ that returns one. {ESTIMATOR_HINT}", "model"
            )
        return network

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        backend = cast("NeuralBackend", super().build(framework, spec))
        outputs = backend.forward([spec.features.make_blank_batch()])
        output_count = spec.features.task.outputs
        if outputs.shape != (1, output_count):
            raise SettingError(f"for one row it must give the shape (1, {output_count}), not {outputs.shape}.", "model")
        if output_count > 1 and outputs.min() >= 0 and abs(outputs.sum() - 1) < 1e-5:
            raise SettingError("it must give logits, not probabilities. Remove its last softmax.", "model")
        return backend
