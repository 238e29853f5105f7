"""report.html in a real browser."""

from contextlib import chdir
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from helpers import MARKUP_TEXT, make_passenger_table, run_stages
from stopwell.core.files import read_json
from stopwell.core.text import format_number

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("report")]

PARAMS = """\
datasets:
  many: {train: raw/table.csv, target: Band, ignore: [Price]}
  price: {train: raw/table.csv, target: Price, ignore: [Band]}
  digits: {source: digits, rows: 400}
experiments:
  many: {dataset: many, framework: torch, model: mlp, network: {hidden: [8]}, stopping: {max_steps: 60}}
  price:
    {dataset: price, framework: lightgbm, model: boosting, seeds: 2, folds: 2,
     stopping: {monitor: valid_mae, max_steps: 90}}
  weak: {dataset: price, framework: lightgbm, model: boosting, folds: 2, stopping: {max_steps: 5}}
  digits: {dataset: digits, framework: torch, model: mlp, network: {hidden: [8]}, stopping: {patience: 0}}
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    table = make_passenger_table(1540).rename(columns={"Deck": MARKUP_TEXT})
    table = table.replace("stern", MARKUP_TEXT).assign(Price=table["Fare"] * 3 + table["Kept"])
    table["Band"] = [f"{MARKUP_TEXT} {band}" for band in np.argsort(np.argsort(table["Fare"])) // 20]
    with chdir(directory), mock.patch.dict("os.environ", STOPWELL_WORKERS="1"):
        Path("raw").mkdir()
        table.to_csv("raw/table.csv", index=False)
        run_stages(PARAMS)
    return directory / "report.html"


@pytest.fixture(scope="module")
def page(report, browser):
    page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
    page.events = []
    for event in ("request", "console", "pageerror", "dialog"):
        page.on(event, lambda payload: page.events.append(payload))
    page.goto(report.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    return page


def test_report_makes_no_further_requests(page):
    assert len(page.events) == 1


def test_report_shows_every_section(page):
    text = page.locator("main").inner_text()
    parts = ["95% interval", "Learning rate", "cooldown", "9 of 77 classes", "Residuals", "Calibration"]
    parts += [
        "test predictions",
        "confident mistakes",
        "Sample inputs",
        "The columns that matter",
        "Where it errs most",
    ]
    assert [part for part in parts if part not in text] == []
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 12


def test_first_screen_summarizes_the_submitted_model(page, report):
    answer = page.locator(".answer").nth(1)
    predictions = pd.read_csv(report.with_name("predictions") / "price.csv")
    assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 900
    error = format_number((predictions["actual"] - predictions["predicted"]).abs().mean())
    for phrase in ("price is submitted, in submissions/price.csv", f"Price is off by {error}", "weak is significant"):
        assert phrase in answer.inner_text()


def locate_run(page, name):
    return page.locator("details", has=page.locator(f"#run-{name}"))


def test_boosting_curves_are_labeled_in_rounds(page, report):
    metrics = read_json(report.with_name("results") / "price/metrics.json")
    run = locate_run(page, "price")
    chart = run.locator("svg[aria-label=MAE]").text_content()
    assert all(f"seed {seed} fold {fold}" in chart for seed in (0, 1) for fold in (1, 2))
    assert "boosting round" in chart and "the lowest valid mae" in chart
    assert "epoch" not in run.text_content()
    assert f"round {metrics['best_epoch']:g}" in page.locator(".leaderboard").nth(1).inner_text()


def test_residual_chart_includes_the_largest_errors(page, report):
    run = locate_run(page, "price")
    predictions = pd.read_csv(report.with_name("predictions") / "price.csv")
    tooltips = run.locator("svg[aria-label^=Residuals] circle title").all_text_contents()
    for row in predictions.loc[
        (predictions["actual"] - predictions["predicted"]).abs().nlargest(12).index
    ].itertuples():
        assert f"actual {format_number(row.actual)}, predicted {format_number(row.predicted)}" in tooltips
        assert row.Ticket in page.locator("main").inner_text()
    assert "the 300 largest errors" in run.text_content()


def test_confusion_chart_matches_the_stored_counts(page, report):
    run = locate_run(page, "many")
    counts = pd.read_csv(report.with_name("results") / "many/confusion.csv")
    error_count = counts.query("actual != predicted")["rows"].sum()
    assert f"; {error_count} of {counts['rows'].sum()} rows are wrong" in run.text_content()
    worst_class, row_count = run.locator("table tr").nth(1).locator("td").all_text_contents()[:2]
    tooltips = [
        tooltip
        for tooltip in run.locator("svg[aria-label^=Confusion] title").all_text_contents()
        if f"of {worst_class} taken" in tooltip or f"of {worst_class} predicted" in tooltip
    ]
    assert sum(int(tooltip.split()[0]) for tooltip in tooltips) == int(row_count)


def test_curve_shows_a_tooltip_on_hover(page):
    area = page.locator("svg[aria-label=Loss] .hover").first
    tooltip = area.get_by_text("valid loss")
    assert not tooltip.is_visible()
    area.locator("rect").first.hover()
    assert tooltip.is_visible()


def test_user_text_is_escaped(report):
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(report.read_text())
    assert not [tag for tag, attributes in tags if tag == "script" or any(name.startswith("on") for name in attributes)]
    assert {attributes["src"][:10] for tag, attributes in tags if tag == "img"} == {"data:image"}
    assert {attributes["href"][0] for tag, attributes in tags if tag == "a"} == {"#"}
    assert {MARKUP_TEXT, *(f"{MARKUP_TEXT} {band}" for band in range(77))} <= set(texts)


FIND_LAYOUT_ERRORS = r"""() => {
    const errors = [];
    for (const table of document.querySelectorAll('.table')) {
        if (table.scrollWidth > table.clientWidth + 1) errors.push('overflows: ' + table.innerText.slice(0, 60));
    }
    const walker = document.createTreeWalker(document.querySelector('main'), NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
        if (node.parentElement.closest('svg')) continue;
        for (const match of node.data.matchAll(/[-+]?\d[\d.,e%-]*\d/g)) {
            const range = new Range();
            range.setStart(node, match.index);
            range.setEnd(node, match.index + match[0].length);
            if (range.getClientRects().length > 1) errors.push('breaks: ' + match[0]);
        }
    }
    for (const text of document.querySelectorAll('.charts > svg > text')) {
        const box = text.getBoundingClientRect(), frame = text.parentElement.getBoundingClientRect();
        if (box.left < frame.left - 1 || box.right > frame.right + 1) errors.push('is cut: ' + text.textContent);
    }
    return errors;
}"""


@pytest.mark.parametrize(
    ("width", "theme"), [(390, "dark"), (700, "light"), (900, "dark"), (1100, "light"), (1920, "dark")]
)
def test_layout_fits_the_viewport(page, width, theme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=theme)
    assert page.evaluate(FIND_LAYOUT_ERRORS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    sizes = "[...document.querySelectorAll('.charts > svg')].map(chart => 12 * chart.getScreenCTM().a)"
    assert min(page.evaluate(sizes)) > 11
    colors = (
        "[getComputedStyle(document.body).backgroundColor, getComputedStyle(document.querySelector('svg rect')).fill]"
    )
    assert [int(color[4:].split(",")[0]) < 50 for color in page.evaluate(colors)] == [theme == "dark"] * 2
