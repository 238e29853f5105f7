"""A project's own mlflow.db: migration, relocation, and what the user and earlier releases left in it."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db import utils

from helpers import PATHS, Project
from mlflow_stores import (
    PARAMS,
    create_repository,
    enter_project,
    run_command,
    take_snapshot,
    track_script,
    train_study,
)
from stopwell import StopwellError, track
from stopwell.tracking import database
from stopwell.tracking.store import Store, read_curve

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("local store")]

BLEND_PARAMS = f"""{PARAMS}\
  stumps: {{dataset: d, framework: lightgbm, model: boosting, network: {{leaves: 2}}, stopping: {{max_steps: 40}}}}
blends: {{both: {{dataset: d, of: [trees, stumps]}}}}
"""


@pytest.fixture(scope="module")
def synced(tmp_path_factory):
    project = track_script(train_study(create_repository(tmp_path_factory.mktemp("local") / "project")))
    run_command(project, "sync")
    return project


@pytest.fixture
def project(synced, tmp_path):
    """A copy under another directory name."""
    return Project(shutil.copytree(synced.path, tmp_path / "renamed"))


def execute_sql(path, statement):
    with closing(sqlite3.connect(path / "mlflow.db" if path.is_dir() else path)) as connection, connection:
        return connection.execute(statement).fetchall()


def get_model(project, run):
    return project.create_client().get_logged_model(run.data.tags["model_uri"].rpartition("/")[2])


def test_local_store_needs_no_id_file(synced):
    assert not (synced.path / ".stopwell-id").exists()


def test_old_schema_is_migrated_with_a_backup_and_a_newer_one_is_refused(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    config = utils._get_alembic_config(uri)
    utils.InitialBase.metadata.create_all(sqlalchemy.create_engine(uri))
    old_revision = [step.revision for step in utils.ScriptDirectory.from_config(config).walk_revisions()][3]
    command.upgrade(config, old_revision)
    execute_sql(tmp_path, "insert into experiments (experiment_id, name, lifecycle_stage) values (7, 'mine', 'active')")
    execute_sql(tmp_path, "insert into experiment_tags (key, value, experiment_id) values ('note', 'kept', 7)")
    assert MlflowClient(database.prepare_database(tmp_path)).get_experiment("7").tags == {"note": "kept"}
    (backup,) = tmp_path.glob("mlflow.db.*.backup")
    assert execute_sql(backup, "select version_num, value from alembic_version, experiment_tags") == [
        (old_revision, "kept")
    ]
    execute_sql(tmp_path, "update alembic_version set version_num = 'future'")
    with pytest.raises(StopwellError, match="written by a newer MLflow"):
        database.prepare_database(tmp_path)


@pytest.mark.parametrize(("root", "slash"), [("file:///C:/My%20Work/mlruns/", "/"), ("C:\\Work\\mlruns\\", "\\")])
def test_store_from_windows_is_relocated(project, root, slash):
    execute_sql(project.path, f"update experiments set artifact_location = '{root}' || experiment_id")
    execute_sql(project.path, f"update runs set artifact_uri = '{root}' || experiment_id || '{slash}' || run_uuid")
    database.prepare_database(project.path)
    (run,) = project.find_runs("trees")
    assert run.info.artifact_uri == f"{project.path}/mlruns/{run.info.experiment_id}/{run.info.run_id}"


def test_users_runs_keep_their_artifact_locations(project):
    client = project.create_client()
    experiment_id = client.create_experiment("mine", f"{project.path}/notebooks/mlruns/3")
    runs = [client.create_run(item) for item in (experiment_id, project.find_runs("trees")[0].info.experiment_id)]
    snapshot = take_snapshot(client, [experiment_id])
    run_command(project, "sync")
    assert take_snapshot(client, [experiment_id]) == snapshot
    assert [client.get_run(run.info.run_id).info for run in runs] == [run.info for run in runs]


def test_every_page_of_runs_is_found(project):
    execute_sql(
        project.path,
        "with recursive n(i) as (select 1 union all select i + 1 from n where i < 1000) insert into runs "
        "(run_uuid, name, user_id, status, start_time, lifecycle_stage, experiment_id) "
        "select 'run' || i, 'r', 'u', 'FINISHED', i, 'active', 1 from n",
    )
    with enter_project(project):
        assert len(Store(PATHS).find_runs("")) == 1002


def test_deleted_experiment_stays_deleted(project):
    client = project.create_client()
    experiment_id = project.find_runs("trees")[0].info.experiment_id
    client.delete_experiment(experiment_id)
    run_command(project, "sync")
    assert client.get_experiment(experiment_id).lifecycle_stage == "deleted"
    assert [client.get_experiment(run.info.experiment_id).name for run in project.find_runs("trees")] == ["d (2)"]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_renamed_runs_and_experiments_keep_their_identity(project, is_legacy):
    client = project.create_client()
    runs = [*project.find_runs("trees"), *project.find_runs("net")]
    for run in runs:
        client.update_run(run.info.run_id, name="my best")
        client.rename_experiment(run.info.experiment_id, f"mine {run.info.experiment_id}")
    if is_legacy:
        execute_sql(project.path, "delete from experiment_tags where key like 'stopwell.%'")
        execute_sql(project.path, "delete from tags where key = 'stopwell.name'")
    run_command(track_script(project, "wide"), "sync")
    states = [(run.data.tags["current"], run.data.metrics["rank"]) for run in project.find_runs("my best")]
    assert states == [("true", 1)] * 2
    assert project.find_runs("trees") == project.find_runs("net") == []
    assert project.find_runs("wide")[0].info.experiment_id == runs[1].info.experiment_id


def test_renamed_study_directory_keeps_its_runs(tmp_path):
    root = create_repository(tmp_path / "project")
    (root.path / "before").mkdir()
    study = train_study(Project(root.path / "before"))
    run_command(root, "sync")
    study = Project(study.path.rename(root.path / "after"))
    run_command(root, "sync")
    train_study(study, PARAMS.replace("40", "20"))
    run_command(root, "sync")
    states = [(run.data.tags["study"], run.data.tags["current"]) for run in root.find_runs("trees")]
    assert states == [("after", "true"), ("after", "false")]


def test_superseded_blend_is_marked_until_it_is_current_again(project):
    run_command(train_study(project, BLEND_PARAMS), "sync")
    run_command(train_study(project, BLEND_PARAMS.replace("40", "20")), "sync")
    current, superseded = project.find_runs("both")
    assert superseded.data.tags["differs"].startswith("another model of ")
    sources = [get_model(project, run).tags["mlflow.source.name"] for run in (current, superseded)]
    assert sources == ["blend@both", "superseded: blend@both"]
    run_command(train_study(project, BLEND_PARAMS), "sync")
    tags = get_model(project, superseded).tags
    assert tags["mlflow.source.name"] == "blend@both"
    assert tags["current"] == "true"
    assert "differs" not in tags


def test_promote_keeps_the_runs_duration_and_its_one_logged_model(project):
    execute_sql(
        project.path,
        "with recursive n(i) as (select 1 union all select i + 1 from n where i < 1001) "
        "insert into registered_models (name) select 'a' || i from n",
    )
    (before,) = project.find_runs("trees")
    run_command(project, "promote")
    assert "version 2 of d" in run_command(project, "promote", "--alias", "staging")
    (after,) = project.find_runs("trees")
    assert (after.info.start_time, after.info.end_time) == (before.info.start_time, before.info.end_time)
    (model,) = project.create_client().search_logged_models([after.info.experiment_id])
    assert model.tags["mlflow.modelVersions"] == '[{"name": "d", "version": "1"}, {"name": "d", "version": "2"}]'


def test_promote_uses_an_untagged_registered_model_only_if_it_is_named(project):
    execute_sql(project.path, "insert into registered_models (name) values ('d')")
    with pytest.raises(SystemExit, match="did not create the registered model d"):
        run_command(project, "promote")
    assert "version 1 of d" in run_command(project, "promote", "--name", "d")
    assert "already" in run_command(project, "promote")


@pytest.mark.parametrize("is_first_value_synced", [False, True])
def test_last_value_of_a_step_that_is_logged_twice_holds(project, is_first_value_synced):
    with enter_project(project), track("twice") as run:
        run.log(5, loss=9.0)
        if is_first_value_synced:
            run_command(project, "sync")
        run.log(5, loss=2.0)
    run_command(project, "sync")
    (logged,) = project.find_runs("twice")
    with enter_project(project):
        assert [point["loss"] for point in read_curve(logged.info.run_id, PATHS)] == [2.0]
    assert logged.data.metrics["curve/loss"] == 2.0


def test_secret_in_a_record_of_an_earlier_release_does_not_reach_mlflow(project):
    track_script(project, "old", logger="placeholder")
    (record,) = project.path.glob(".stopwell/runs/old/*/record.json")
    record.write_text(record.read_text().replace("placeholder", "Namespace(project='demo', api_key='dummy-value')"))
    run_command(project, "sync")
    assert project.find_runs("old")[0].data.params["logger"] == "Namespace(project='demo', api_key=***)"
