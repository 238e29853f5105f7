"""The subcommands of `stopwell`, and the options of each."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stopwell.cli import commands
from stopwell.core.layout import STAGES
from stopwell.core.process import run_as_command
from stopwell.records.study_paths import StudyPaths


def _add_read_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument_group("file format, to override what is inferred").add_argument
    add_option("--separator", metavar="CHARACTER", help="such as ';', tab or space")
    add_option("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add_option("--skip", type=int, metavar="N", help="lines above the table")
    add_option("--header", action=argparse.BooleanOptionalAction, help="whether the first line names the columns")
    add_option("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells, or are just text")
    add_option("--encoding", help="such as cp1251 or shift_jis")
    add_option(
        "--missing", action="append", metavar="MARKER", help="a cell that means no value, such as -999; may be repeated"
    )
    add_option("--day-first", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
    add_option("--first-year", type=int, metavar="YEAR", help="the earliest year that a two-digit year can mean")
    add_option("--sheet", help="the sheet to read from a spreadsheet")


def _add_init_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the new study, or a project that has its own code")
    parser.add_argument("--quick", action="store_true", help="a fast baseline: two experiments, one split, no download")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="for each `dvc repro` of the whole study")
    add_option = parser.add_argument_group("files").add_argument
    add_option("--train", metavar="PATH", help="a table, an array, or a directory or archive of images or texts")
    add_option("--test", metavar="PATH", help="scored if it has labels, else predicted (default: hold out a fifth)")
    add_option("--sample", metavar="PATH", help="a sample submission to follow")
    add_option("--labels", metavar="PATH", help="the labels of a flat directory or an array")
    add_option("--test-labels", metavar="PATH", help="the same for --test")
    add_option(
        "--images", metavar="PATH", help="the directory of the files that a column names (default: found beside it)"
    )
    add_option("--test-images", metavar="PATH", help="the same for --test, where its files are elsewhere")
    add_option(
        "--join",
        nargs="+",
        action="append",
        metavar=("PATH", "KEY"),
        help="a side table, and its key columns (default: inferred); may be repeated",
    )
    add_option("--name", help="of the dataset (default: the directory's)")
    add_option = parser.add_argument_group("task, to override what is inferred").add_argument
    add_option(
        "--target", action="append", metavar="COLUMN", help="its name or position; -1 is the last; may be repeated"
    )
    add_option(
        "--label-separator", metavar="CHARACTER", help="between the labels that one cell lists, such as '|' or space"
    )
    add_option("--weight", metavar="COLUMN", help="the column of row weights")
    add_option("--order", nargs="+", metavar="LABEL", help="the ordinal classes, from lowest to highest")
    add_option("--positive", metavar="LABEL", help="the positive class of a binary target")
    add_option("--id", metavar="COLUMN", help="the column of row ids")
    add_option("--id-format", metavar="TEMPLATE", help="compose the id from columns, as in '{Store}_{Date}'")
    add_option("--key", nargs="+", metavar="COLUMN", help="without an id, the columns that identify a row")
    add_option("--task", help="classification, regression, multilabel, ordinal, counts or forecast")
    add_option(
        "--metric",
        help="accuracy, auc, log_loss, f1, precision, recall, rmse, mae, rmsle, r2, qwk, poisson, tweedie, micro_f1, "
        "wape or mase",
    )
    add_option("--ignore", nargs="+", action="extend", metavar="COLUMN", help="columns that are not features")
    add_option(
        "--types",
        nargs=2,
        action="append",
        metavar=("COLUMN", "TYPE"),
        help="number, category, boolean, date, time, text or photo",
    )
    add_option("--label-map", nargs=2, action="append", metavar=("FROM", "TO"), help="read one label as another")
    add_option("--value-map", nargs=3, action="append", metavar=("COLUMN", "FROM", "TO"), help="the same for a feature")
    add_option("--image-shape", nargs="+", type=int, metavar="N", help="height, width and optionally channels")
    add_option("--balance", action=argparse.BooleanOptionalAction, help="weight the classes and tune the decision")
    add_option = parser.add_argument_group("the split, which is otherwise stratified").add_argument
    add_option("--group", metavar="COLUMN", help="keep rows that share its value in one split")
    add_option("--time", metavar="COLUMN", help="hold out the latest rows")
    add_option("--valid", type=float, metavar="FRACTION", help="the fraction of rows to validate on")
    add_option = parser.add_argument_group("a forecast, which also takes --time").add_argument
    add_option("--series", nargs="+", metavar="COLUMN", help="the columns that name a series")
    add_option("--horizon", type=int, metavar="N", help="the steps to forecast (default: those of the test file)")
    add_option("--seasons", nargs="+", type=int, metavar="N", help="their lengths in steps (default: by the frequency)")
    _add_read_options(parser)


def _add_images_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=Path, metavar="PATH", help="the directory of the files that a column names")


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [MODEL] ROWS..."
    parser.epilog = (
        "MODEL is an experiment or blend of this study, or a model's directory (default: the submitted one)."
    )
    parser.add_argument(
        "rows", nargs="+", metavar="ROWS", help="files, directories, texts, or rows such as 6.4,3.2,4.5,1.5"
    )
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write to this file, atomically")
    parser.add_argument("--history", type=Path, metavar="FILE", help="newer values of a forecast's series")
    _add_images_option(parser)
    _add_read_options(parser)


def _add_score_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option(
        "models", nargs="*", metavar="MODEL", help="one model to score or two to compare (default: the submitted one)"
    )
    add_option("file", type=Path, metavar="FILE", help="labelled rows, in any format that training reads")
    add_option("--labels", type=Path, metavar="PATH", help="the labels of a flat directory or an array")
    add_option("--metric", help="the primary metric, which decides the verdict (default: the study's)")
    _add_images_option(parser)
    _add_read_options(parser)


def _add_explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="an experiment or blend of this study (default: the submitted one)")
    parser.add_argument("--row", help="explain one row: its id, its cells, its text or its file")


def _add_promote_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("model", nargs="?", help="an experiment or blend of this study (default: the submitted one)")
    add_option("--alias", default="champion", help="default: champion")
    add_option("--name", help="of the registered model (default: the dataset's)")
    add_option("--force", action="store_true", help="even if it fails the gate against the alias's current version")


def _add_replay_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("source", help="an experiment's name, a model's directory, an MLflow run id, or a CSV of a curve")
    add_option("--monitor", metavar="METRIC", help="the metric to monitor (default: the validation loss)")
    add_option("--mode", choices=["min", "max"], help="its direction, if its name does not imply one")
    add_option("--patience", type=int, nargs="+", default=[3, 5, 10], metavar="N", help="default: 3 5 10")
    add_option("--min-delta", type=float, default=0.0, metavar="X", help="the minimum gain that resets patience")
    add_option("--relative", action="store_true", help="read --min-delta as a fraction of the value")
    add_option("--target", type=float, metavar="X", help="also try stopping at this value")
    add_option("--minutes", type=float, metavar="X", help="also try this time limit, on a curve with seconds")


def _add_sweep_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("experiment", help="an experiment with a search space under `sweeps` in params.yaml")
    add_option("--write", action="store_true", help="write the best settings into params.yaml")
    add_option("--trials", type=int, metavar="N", help="the total count; a higher one extends a finished sweep")
    add_option("--prune", action=argparse.BooleanOptionalAction, help="whether to stop unpromising trials early")
    add_option("--retry", action="store_true", help="run the trials that failed again")
    add_option = parser.add_argument_group(
        "workers; each option also has a variable, such as STOPWELL_WORKERS"
    ).add_argument
    add_option("--workers", type=int, metavar="N", help="trials at a time (default: as many as there are cores)")
    add_option("--threads", type=int, metavar="N", help="per worker (default: the cores divided among the workers)")
    add_option("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT, ray://HOST:PORT or auto")
    add_option("--gpus", type=float, metavar="N", help="per worker, on Ray; may be a fraction")


def _add_diff_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", nargs="?", help="a git revision (default: the merge base with the main branch)")
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--md", action="store_true", help="print Markdown, for a pull request")
    output_format.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--check", action="store_true", help="fail if a result is worse, inconclusive, not comparable or stale"
    )
    parser.add_argument(
        "--accept", action="store_true", help="let a change pass that is inconclusive or not comparable"
    )
    parser.add_argument(
        "--study",
        action="append",
        type=Path,
        metavar="DIRECTORY",
        help="a study to check; may be repeated (default: all)",
    )


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", type=Path, default=Path(), help="its directory (default: the current one)")


def _add_ui_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000)


def _add_stage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("name", nargs="?", help="of the dataset, experiment or blend")


@dataclass(frozen=True)
class Command:
    summary: str
    handler: Callable[[argparse.Namespace], None]
    add_options: Callable[[argparse.ArgumentParser], None] | None = None


COMMANDS = {
    "init": Command(
        "write a study for your data, or without data the quick study", commands.run_init, _add_init_options
    ),
    "check": Command("check a study's params.yaml without running it", commands.run_check, _add_check_options),
    "diff": Command(
        "compare the results with a git revision, and tell a gain from noise", commands.run_diff, _add_diff_options
    ),
    "predict": Command(
        "run new raw rows through a trained experiment, and print CSV", commands.run_predict, _add_predict_options
    ),
    "score": Command(
        "score a model on new labelled rows, or compare two models on them", commands.run_score, _add_score_options
    ),
    "explain": Command(
        "show a model's important columns and words, and its error slices", commands.run_explain, _add_explain_options
    ),
    "promote": Command(
        "register a model in MLflow under an alias, unless it is worse", commands.run_promote, _add_promote_options
    ),
    "report": Command("write report.html for this study, or for this project's tracked scripts", commands.run_report),
    "replay": Command(
        "show where each classic rule would have stopped a run", commands.run_replay, _add_replay_options
    ),
    "sweep": Command("search an experiment's settings on its validation rows", commands.run_sweep, _add_sweep_options),
    "ui": Command("show this project's runs in MLflow", commands.run_ui, _add_ui_options),
    "sync": Command("rebuild missing MLflow runs from the run records", commands.run_sync),
    "stage": Command("run one stage, as dvc.yaml does", commands.run_stage, _add_stage_options),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stopwell", description="Tools beside the pipeline, which `dvc repro` runs.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        description = f"{command.summary[0].upper()}{command.summary[1:]}."
        subparser = subparsers.add_parser(name, help=command.summary, description=description)
        subparser.set_defaults(handler=command.handler)
        if command.add_options:
            command.add_options(subparser)
    return parser


def main() -> None:
    options = build_parser().parse_args()
    options.paths = StudyPaths.from_current_directory()
    with run_as_command():
        options.handler(options)
