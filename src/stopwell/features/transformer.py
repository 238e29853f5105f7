"""A user's feature engineering: a scikit-learn transformer, stored with skops and so without pickle."""

from copy import deepcopy
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.user_code import ImportSpec
from stopwell.features.row_alignment import TransformerOutput, check_row_order, restore_row_order
from stopwell.features.skops_storage import load_fitted, serialize_fitted

TRANSFORMER_FILE = "transformer.skops"


class Transformer(Protocol):
    def fit(self, table: pd.DataFrame, labels: np.ndarray, /) -> object: ...

    def transform(self, table: pd.DataFrame, /) -> TransformerOutput: ...


def fit_transformer(spec: ImportSpec, table: pd.DataFrame, labels: np.ndarray) -> tuple[Transformer, TransformerOutput]:
    """Build and fit the transformer that `spec` names. Return it and its output for `table`.

    That output may differ from the output of `transform`, as a target encoder's does.
    """
    transformer = spec.call()
    if not (hasattr(transformer, "fit") and hasattr(transformer, "transform")):
        raise SettingError(f"{spec.use} needs the methods fit and transform.", "transformer")
    if hasattr(transformer, "fit_transform"):
        output = _align_output(transformer.fit_transform(table.reset_index(drop=True), labels), len(table))
    else:
        transformer.fit(table.reset_index(drop=True), labels)
        output = apply_transformer(transformer, table)
    # On a copy, in case `transform` changes the transformer's state.
    check_row_order(table, output, partial(apply_transformer, deepcopy(transformer)))
    return transformer, output


def apply_transformer(transformer: Transformer, table: pd.DataFrame) -> TransformerOutput:
    """Return the output of the fitted `transformer`, with its rows in the order of `table`."""
    return _align_output(transformer.transform(table.reset_index(drop=True)), len(table))


def _align_output(output: TransformerOutput, row_count: int) -> TransformerOutput:
    if len(getattr(output, "shape", ())) != 2 or output.shape[0] != row_count:
        raise StopwellError(
            f"the transformer must return a DataFrame or a matrix of the {row_count:,} rows that it was given."
        )
    return restore_row_order(output)


def split_output(output: TransformerOutput) -> tuple[pd.DataFrame, list[sparse.csr_matrix]]:
    """Return a transformer's `output` as a table and no matrix or, if it is sparse, as no columns and one matrix."""
    if sparse.issparse(output):
        return pd.DataFrame(index=range(output.shape[0])), [sparse.csr_matrix(output, dtype=np.float32)]
    return pd.DataFrame(output).infer_objects().rename(columns=str).reset_index(drop=True), []


def serialize_transformer(spec: ImportSpec, transformer: Transformer | None) -> bytes:
    content = serialize_fitted(transformer, spec.use, "transformer")
    load_transformer(spec, content)  # so that a model that cannot be loaded fails before it is trained
    return content


def load_transformer(spec: ImportSpec, content: bytes) -> Transformer:
    return load_fitted(content, spec.use, "transformer")
