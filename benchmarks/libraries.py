"""STOPWELL_DATA=... python -m benchmarks.libraries

Time Stopwell's TF-IDF, folds and charts beside the library that could replace each. For the optimisers and the
gradients, see benchmarks.optimizers.
"""

import io
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import print_table, run_in_new_process

ROUND_COUNT = 3

type Implementations = tuple[Callable[[], object], Callable[[], object]]
"""Stopwell's, and the library's."""


def prepare_tfidf() -> Implementations:
    """Count the words and character n-grams of 2,000 newsgroup posts."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    from stopwell.data.sources import SOURCES
    from stopwell.features.factory import fit_features
    from stopwell.features.settings import FeatureConfig, TextSettings

    rows = SOURCES["newsgroups"]()["train"].take(np.arange(0, 10_000, 5))
    config = FeatureConfig(text=TextSettings(characters=True))
    vectorizers = [
        TfidfVectorizer(max_features=50_000),
        TfidfVectorizer(max_features=50_000, analyzer="char_wb", ngram_range=(2, 5)),
    ]
    return (
        lambda: fit_features(rows, config),
        lambda: [vectorizer.fit_transform(rows.inputs["text"]) for vectorizer in vectorizers],
    )


def prepare_folds() -> Implementations:
    """Divide 20,000 rows into five stratified folds that keep duplicates together."""
    import pandas as pd
    from sklearn.model_selection import StratifiedGroupKFold

    from stopwell.data.rows import Rows
    from stopwell.data.splitting.folds import assign_folds
    from stopwell.data.splitting.row_keys import assign_positional_keys
    from stopwell.records.schema import Schema

    values = np.random.default_rng(0).integers(100_000, size=20_000)
    rows = Rows(Schema("classification", {"x": "number"}, ["a", "b"]), pd.DataFrame({"x": values}), values % 2)
    return (
        lambda: assign_folds(assign_positional_keys(rows), 5, 0),
        lambda: list(StratifiedGroupKFold().split(values, rows.labels, values)),
    )


def prepare_chart() -> Implementations:
    """Draw two curves of 80 points as SVG. Stopwell's has tooltips too, which Matplotlib's lacks."""
    from matplotlib.figure import Figure

    from stopwell.reporting.svg import Plot

    epochs = np.arange(80.0)
    curves = [1 / (1 + epochs) ** power for power in (1, 2)]

    def draw_with_stopwell() -> str:
        plot = Plot("Loss", "epoch", (0, 80), (0, 1))
        for curve in curves:
            plot.draw_line(epochs, curve, "red")
        plot.add_tooltips(epochs.tolist(), ([f"epoch {epoch}", "loss 1"] for epoch in epochs))
        return str(plot)

    def draw_with_matplotlib() -> None:
        figure = Figure()
        axes = figure.subplots()
        for curve in curves:
            axes.plot(epochs, curve)
        figure.savefig(io.StringIO(), format="svg")

    return draw_with_stopwell, draw_with_matplotlib


COMPONENTS = {"tfidf": prepare_tfidf, "folds": prepare_folds, "chart": prepare_chart}


def measure_seconds(name: str) -> np.ndarray:
    """Return the median seconds of each implementation, in alternating rounds after one warm-up round."""
    implementations = COMPONENTS[name]()
    seconds = np.zeros((1 + ROUND_COUNT, len(implementations)))
    for round_index, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        implementations[index]()
        seconds[round_index, index] = time.perf_counter() - start
    return np.median(seconds[1:], axis=0)


def main() -> None:
    rows = []
    for name in COMPONENTS:
        seconds, library_seconds = run_in_new_process(measure_seconds, name)
        rows.append([name, f"{seconds:.3f}", f"{library_seconds:.3f}", f"{library_seconds / seconds:.1f}×"])
    print_table(rows, "Component", "Stopwell, s", "Library, s", "Ratio")


if __name__ == "__main__":
    main()
