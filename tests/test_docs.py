import html
import re

import pytest

from helpers import REPOSITORY, Project, make_passenger_table, run_stages
from stopwell.core import layout
from stopwell.core.files import read_json
from stopwell.study.params import load_study

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_library_examples_run_and_stop_early(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-script.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    printed = capsys.readouterr().out
    assert printed.count("Stopped at epoch") == 4
    assert printed.count("had levelled off") == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"(?m)^#+ (.*)", html.unescape(target.read_text())) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (name, anchor)


@pytest.mark.slow
@pytest.mark.extended
def test_the_tutorial_for_a_script_runs_as_written(tmp_path):
    script, *commands = re.findall(r"```\w+\n(.*?)```", (REPOSITORY / "docs/tutorial-script.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    assert "Better: 1 better" in Project(tmp_path).run("sh", "-ec", "".join(commands), STOPWELL_TRACKING="off")


@pytest.mark.slow
def test_custom_code_example_trains(study_directory):
    params, code = re.findall(r"```\w+\n(.*?)```", (REPOSITORY / "docs/own-code.md").read_text(), re.DOTALL)
    houses = make_passenger_table(300).rename(columns={"Fare": "LotArea"})
    houses.assign(SalePrice=1000 * houses["LotArea"]).to_csv("raw/houses.csv", index=False)
    (study_directory / "custom/mine.py").write_text(code)
    run_stages(params)
    metrics = read_json(study_directory / "results/net/metrics.json")
    assert metrics["stop_reason"] == "callback"
    assert metrics["valid"]["median_error"] < 10_000


def test_the_examples_of_ensembles_and_sweeps_are_valid(study_directory):
    ensembles, sweeps = (
        re.findall(r"```yaml\n(.*?)```", (REPOSITORY / f"docs/{page}.md").read_text(), re.DOTALL)[0]
        for page in ("ensembles", "sweeps")
    )
    layout.PARAMS.write_text(
        re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/pretrained.md").read_text(), re.DOTALL)[0]
    )
    assert load_study(layout.PARAMS).experiments["tuned"].network.tune == 2
    layout.PARAMS.write_text(
        re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/forecasts.md").read_text(), re.DOTALL)[0]
    )
    assert load_study(layout.PARAMS).datasets["sales"].is_forecast
    layout.PARAMS.write_text(ensembles)
    assert load_study(layout.PARAMS).blends
    layout.PARAMS.write_text((REPOSITORY / "params.yaml").read_text() + sweeps)
    assert load_study(layout.PARAMS).sweeps
