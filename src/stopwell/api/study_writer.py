"""Infer the params for the arguments of `fit`, and write their study unless its directory already holds it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from stopwell.api.arguments import (
    KEYWORDS,
    DatasetArguments,
    PathLike,
    create_table_directory,
    shorten_table_paths,
)
from stopwell.api.pipeline import lock_study
from stopwell.api.study_directory import (
    FitRecord,
    archive_study,
    check_directory,
    compute_fingerprint,
    create_default_directory,
    merge_params,
)
from stopwell.core.files import JsonObject, write_text
from stopwell.data.settings import Dataset
from stopwell.records.study_paths import StudyPaths
from stopwell.scaffold import init
from stopwell.scaffold.params_generator import GeneratedParams, infer_params
from stopwell.sweeps.params_editor import parse_params, rewrite_params

SPELLINGS = {key: key for key in (*KEYWORDS, "time_limit")}


@contextmanager
def prepare_study(
    arguments: DatasetArguments, directory: PathLike | None, quick: bool, time_limit: float | None, verbose: bool
) -> Iterator[tuple[StudyPaths, str]]:
    """Yield the study for `arguments` and its dataset's name. The study is locked during the block."""
    study_directory = None if directory is None else Path(directory).expanduser().resolve()
    if study_directory:
        check_directory(study_directory)
    with ExitStack() as stack:
        with create_table_directory() as table_directory:
            params, fingerprint = _generate_params(arguments, table_directory, quick, time_limit)
            if study_directory:
                dataset_name = init.derive_dataset_name(study_directory.name)
            else:
                study_directory, dataset_name = create_default_directory(params.settings["target"], fingerprint)
            init.check_outside_data(params, study_directory)
            paths = StudyPaths(study_directory)
            if verbose:
                print(*params.findings, params.duration_sentence, f"Study: {study_directory}", sep="\n", flush=True)

            stack.enter_context(lock_study(paths))
            record = FitRecord.load(study_directory) or FitRecord(dataset_name)
            if record.fingerprint != fingerprint:
                baseline = _write_study(params, record, arguments, paths, verbose)
                FitRecord(record.dataset_name, fingerprint, baseline).write(study_directory)
        yield paths, record.dataset_name


def _generate_params(
    arguments: DatasetArguments, table_directory: Path, quick: bool, time_limit: float | None
) -> tuple[GeneratedParams, str]:
    """Return the study's params, and the fingerprint of all that determines them."""
    settings = arguments.write_frames(table_directory)
    with init.translate_setting_errors(SPELLINGS):
        evidence = arguments.infer_settings(Dataset.model_validate(settings))
        for (*section, key), candidate in evidence.items():
            if section:
                settings[section[0]] = settings.get(section[0], {}) | {key: candidate.value}
            else:
                settings[key] = candidate.value
        params = infer_params(settings, quick, time_limit)
    params = replace(
        params,
        comments=params.comments | {key_path: candidate.evidence for key_path, candidate in evidence.items()},
        findings=[shorten_table_paths(finding, table_directory) for finding in params.findings],
    )
    options = {"quick": bool(quick), "time_limit": time_limit and float(time_limit)}
    return params, compute_fingerprint(params, settings | options)


def _write_study(
    params: GeneratedParams, previous: FitRecord, arguments: DatasetArguments, paths: StudyPaths, verbose: bool
) -> JsonObject:
    """Write the study in place of the `previous` one, and return its params without the user's edits."""
    name = previous.dataset_name
    file_settings, copies = init.plan_copies(params, name)
    params_text = params.render_yaml(name, file_settings)
    columns = arguments.frames["train"].columns if "train" in arguments.frames else ()
    stated_keys = {*arguments.stated_keys, *file_settings}
    baseline, merged = merge_params(parse_params(params_text), previous, paths, stated_keys, columns)
    params_text = rewrite_params(params_text, merged)

    # After an interrupt from here on, the next call writes the study again, whatever its arguments are.
    replace(previous, fingerprint=None).write(paths.directory)
    archive = archive_study(paths, name)
    if archive:
        # A source may be among the files that were moved, such as the study's own copy of its data.
        copies = {
            source if source.exists() else archive / source.relative_to(paths.directory): copy
            for source, copy in copies.items()
        }
    if archive and verbose:
        print(f"The data or the arguments have changed. The earlier study is now in {archive}.", flush=True)
    init.write_study_files(paths.directory, params_text, copies, file_settings)
    init.set_up_standalone_project(paths.directory, name)
    write_text(paths.params_file, params_text)
    return baseline
