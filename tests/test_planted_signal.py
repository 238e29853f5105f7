"""Whatever column holds the signal, and however it is spelt, the submission recovers it and scores what is reported."""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from helpers import generate_params, run_experiment
from stopwell.data.columns import COLUMN_TYPES

ROW_COUNT = 360

# Each function below returns a writer, which maps a signal between 0 and 1 to the cells of a column.


def make_date_writer(pattern):
    return lambda signal, random: (pd.Timestamp("1961-01-13") + pd.to_timedelta(signal * 9000 // 1, "D")).strftime(
        pattern
    )


def make_time_writer(pattern):
    return lambda signal, random: (pd.Timestamp(0) + pd.to_timedelta(signal * 86_399 // 1, "s")).strftime(pattern)


def make_number_writer(write):
    return lambda signal, random: list(map(write, signal))


def make_choice_writer(low, high):
    return lambda signal, random: [random.choice(high if value > 0.5 else low) for value in signal]


def make_text_writer(low, high, filler, space):
    def make_sentence(word, random):
        return space.join(random.permutation([word, *random.choice(filler.split(), 5)]))

    return lambda signal, random: [make_sentence(high if value > 0.5 else low, random) for value in signal]


SPELLINGS = {
    "number": [
        make_number_writer(lambda value: value * 1e-40),
        make_number_writer(lambda value: value * 1e40),
        make_number_writer(lambda value: int(1.7e12 + value * 60_000)),
        make_number_writer(lambda value: f"{300 + value * 9000:,.0f} €".replace(",", ".")),
        make_number_writer(lambda value: f"${value * 9000:,.2f}"),
        make_number_writer(lambda value: f"{value * 100:.1f} km"),
        make_number_writer(lambda value: f"{value * 99999:06.0f}"),
    ],
    "long": [make_number_writer(lambda value: 2**60 + int(value * 100))],
    "boolean": [make_choice_writer(["no", "No"], ["YES", "yes"]), make_choice_writer(["F"], ["T"])],
    "date": list(map(make_date_writer, ["%Y-%m-%d", "%d/%m/%y", "%m/%d/%Y %H:%M", "%d %b %Y", "%d.%m.%Y"])),
    "time": list(map(make_time_writer, ["%H:%M:%S", "%I:%M %p"])),
    "category": [
        make_choice_writer(["aa"], ["Aa", "AA"]),
        make_choice_writer(["north", "North"], ["SOUTH", "south"]),
        make_choice_writer(["01"], ["02", "10"]),
    ],
    "text": [
        make_text_writer("cold", "warm", "the a day was very quite rather all long", " "),
        make_text_writer("रोटी", "गाड़ी", "आज कल यह वह बहुत अब फिर हम", " "),
        make_text_writer("寒冷", "温暖", "今天 天气 非常 我们 觉得 真的 这里", ""),
        make_text_writer("หนาว", "ร้อน", "วันนี้ อากาศ มาก เรา คิด ที่นี่", ""),
    ],
}
CASES = {
    f"{type_name}-{index}": (type_name, write)
    for type_name, writers in SPELLINGS.items()
    for index, write in enumerate(writers)
}


def test_every_cell_type_has_spellings():
    assert set(SPELLINGS) == set(COLUMN_TYPES) - {"image", "photo"}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=2, phases=[Phase.generate])
@given(
    seed=st.integers(0, 999),
    name=st.sampled_from(["x", "amount_paid", "Größe (netto)"]),
    model=st.sampled_from(["framework: lightgbm, model: boosting", "framework: torch, model: mlp"]),
    label_values=st.sampled_from([("no", "yes"), (0, 1), ("Aa", "aa"), (1.7e12 + 0.25, 1.7e12 + 100.5)]),
)
@pytest.mark.slow
def test_submission_recovers_a_planted_signal(case, seed, name, model, label_values):
    random = np.random.default_rng(seed)
    type_name, write = CASES[case]
    signal = random.random(ROW_COUNT)
    is_regression = isinstance(label_values[0], float)
    labels = np.where(signal > 0.5, *label_values)
    if is_regression:
        labels += random.random(ROW_COUNT)
    table = pd.DataFrame(
        {"id": range(ROW_COUNT), name: write(signal, random), "other": random.normal(size=ROW_COUNT), "y": labels}
    )
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("raw").mkdir()
        params = generate_params(Path(directory), table[:260], "--target", "y", test=table[260:])
        submission, metrics = run_experiment(params, f"{model}, stopping: {{max_steps: 120}}")
    assert f"{COLUMN_TYPES[type_name].title}: {name}" in params
    if is_regression:
        assert np.sqrt(np.mean((submission["y"] - labels[260:]) ** 2)) == pytest.approx(
            metrics["test"]["rmse"], abs=1e-5
        )
        assert metrics["test"]["r2"] > 0.75
    else:
        assert np.mean(submission["y"] == labels[260:]) == pytest.approx(metrics["test"]["accuracy"])
        assert metrics["test"]["accuracy"] > 0.9
