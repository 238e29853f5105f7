"""Keep the rows that a user's transformer returns in the order of their labels."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from stopwell.core.errors import StopwellError

PROBE_ROW_COUNT = 500

type TransformerOutput = pd.DataFrame | np.ndarray | sparse.spmatrix | sparse.sparray


def restore_row_order(output: TransformerOutput) -> TransformerOutput:
    """Return `output` sorted by its index, if that is a permutation of the input's unnamed range index."""
    if not isinstance(output, pd.DataFrame):
        return output
    index = output.index.get_level_values(-1)  # groupby puts its keys before the original index
    if index.name is not None or index.dtype.kind not in "iu":
        return output
    order = index.argsort()
    return output.iloc[order] if np.array_equal(index[order], np.arange(len(index))) else output


def _hash_cells(output: TransformerOutput) -> dict[str, np.ndarray]:
    """Return a hash of each cell of `output`, by column. A sparse matrix is projected onto one column."""
    if sparse.issparse(output):
        output = sparse.csr_matrix(output).sorted_indices() @ np.random.default_rng(0).normal(size=output.shape[1])
    hashes = {}
    for name, column in pd.DataFrame(output).items():
        values = column.astype(np.float32) if column.dtype.kind in "fiu" else column.astype(str)
        hashes[str(name)] = pd.util.hash_pandas_object(values, index=False).to_numpy()
    return hashes


def _is_permuted(expected: dict[str, np.ndarray], actual: dict[str, np.ndarray], min_distinct_count: int) -> bool:
    """Return whether some column has the `expected` values in another order, and none has them in the same order.

    A lag or a running count depends on the order of the rows, so one column in another order is no evidence alone.
    """
    names = [name for name in expected if name in actual and len(np.unique(expected[name])) >= min_distinct_count]
    if any(np.array_equal(expected[name], actual[name]) for name in names):
        return False
    return any(np.array_equal(np.sort(expected[name]), np.sort(actual[name])) for name in names)


def check_row_order(
    table: pd.DataFrame, output: TransformerOutput, transform: Callable[[pd.DataFrame], TransformerOutput]
) -> None:
    """Raise if a transformer reorders rows in a way that no index records.

    `output` is what it returned for the training rows in `table`. Those may be sorted already, so `transform` is also
    applied to a sample in two random orders, whose outputs must be permuted as the inputs are.
    """
    random = np.random.default_rng(0)
    sample = table.iloc[random.permutation(len(table))[:PROBE_ROW_COUNT]]
    order = random.permutation(len(sample))
    expected = {name: hashes[order] for name, hashes in _hash_cells(transform(sample)).items()}
    is_reordered = _is_permuted(expected, _hash_cells(transform(sample.iloc[order])), min_distinct_count=2)
    if isinstance(output, pd.DataFrame) and not is_reordered:
        shared_names = [name for name in table.columns if name in output.columns]
        # Negating a balanced boolean column would look like a permutation of it.
        is_reordered = _is_permuted(
            _hash_cells(table[shared_names]), _hash_cells(output[shared_names]), min_distinct_count=3
        )
    if is_reordered:
        raise StopwellError(
            "the transformer changes the order of the rows and drops their index, so they cannot be matched with "
            "their labels. Return a DataFrame that keeps the input's index, or call sort_index() before dropping it."
        )
