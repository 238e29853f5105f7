"""Pin the revision of each encoder that params.yaml names without a commit, in the committed file encoders.lock."""

from stopwell.core.files import read_json, write_json
from stopwell.core.yaml_locations import locate_setting_errors
from stopwell.features.encoders.hub import COMMIT_PATTERN, resolve_revision
from stopwell.features.encoders.settings import Encoder
from stopwell.records.formats import add_format_version, migrate_record
from stopwell.records.study_paths import StudyPaths
from stopwell.training.settings import Experiment


def _format_pin_key(encoder: Encoder) -> str:
    return encoder.name if encoder.revision is None else f"{encoder.name}@{encoder.revision}"


def _read_pins(paths: StudyPaths) -> dict[str, str]:
    if not paths.encoders_lock_file.exists():
        return {}
    return migrate_record("encoders", read_json(paths.encoders_lock_file))["revisions"]


def pin_encoders(name: str, experiment: Experiment, paths: StudyPaths) -> None:
    """Pin the encoders of the experiment `name`. The hub is queried once; a local encoder's pin is its files' hash."""
    stored_pins = _read_pins(paths)
    pins = dict(stored_pins)
    for encoder in experiment.encoder:
        key = _format_pin_key(encoder)
        is_pinned = key in pins or COMMIT_PATTERN.fullmatch(encoder.revision or "")
        if encoder.is_local or not is_pinned:
            with locate_setting_errors(paths.params_file, "experiments", name):
                pins[key] = resolve_revision(encoder)[0]
    # Even an empty file is written, since it is an output of `check`: `dvc exp run --temp` keeps no other new file.
    if pins != stored_pins or not paths.encoders_lock_file.exists():
        write_json(paths.encoders_lock_file, add_format_version("encoders", {"revisions": dict(sorted(pins.items()))}))


def apply_encoder_pins(experiment: Experiment, paths: StudyPaths) -> Experiment:
    """Return `experiment` with each encoder at its pinned revision."""
    if not experiment.encoder:
        return experiment
    pins = _read_pins(paths)
    encoders = [
        encoder.model_copy(update={"revision": pins.get(_format_pin_key(encoder), encoder.revision)})
        for encoder in experiment.encoder
    ]
    return experiment.model_copy(update={"encoder": encoders})
