"""Keep the project's own SQLite store openable, and pointing at the artifacts beside it."""

import re
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from platformdirs import user_cache_path

from stopwell.core.errors import StopwellError
from stopwell.core.files import write_bytes
from stopwell.tracking.tags import KEY_TAG, LOCAL_TAG, MEMBER_TAG, PROJECT_TAG, TRIAL_TAG

DATABASE = "mlflow.db"
MIN_IDLE_SECONDS = 2
LOCAL_ROOT = r"(?:file:)?(?:[A-Za-z]:)?[/\\].*[/\\]mlruns[/\\]"
"""A directory of artifacts, as a path or a URI of any platform."""
STOPWELL_RUNS = f"select run_uuid from tags where key in ('{KEY_TAG}', '{MEMBER_TAG}', '{TRIAL_TAG}')"
STOPWELL_EXPERIMENTS = f"""
    select experiment_id from experiment_tags where key = '{LOCAL_TAG}'
    union select experiment_id from runs where run_uuid in ({STOPWELL_RUNS})
    and experiment_id not in (select experiment_id from experiment_tags where key = '{PROJECT_TAG}')
"""
"""Those of Stopwell 0.2 have no tag until they are adopted."""
LOCATIONS = [
    ("runs", "artifact_uri", f"run_uuid in ({STOPWELL_RUNS})"),
    ("logged_models", "artifact_location", f"source_run_id in ({STOPWELL_RUNS})"),
    ("model_versions", "source", f"run_id in ({STOPWELL_RUNS})"),
    ("model_versions", "storage_location", f"run_id in ({STOPWELL_RUNS})"),
    ("experiments", "artifact_location", f"experiment_id in ({STOPWELL_EXPERIMENTS})"),
]
"""Each table and column that holds a path, with the condition for the rows that Stopwell wrote."""


def prepare_database(root: Path) -> str:
    """Create, migrate or relocate the store in `root` as needed, and return its URI."""
    database = root / DATABASE
    with FileLock(f"{database}.lock"):
        while _needs_migration(database):
            with suppress(FileExistsError):  # The user's own MLflow client has created it meanwhile.
                _migrate_database(database)
        _relocate_artifacts(database)
    return format_database_uri(database)


def format_database_uri(database: Path) -> str:
    return f"sqlite:///{re.sub('[%?#]', lambda match: quote(match[0]), str(database))}"


def format_artifact_root(root: Path) -> str:
    """Return the directory of artifacts in `root`. MLflow parses it as a URI, so special characters are escaped."""
    directory = root / "mlruns"
    return directory.as_uri() if re.search(r"[%?#;\\]", str(directory)) else str(directory)


def _needs_migration(database: Path) -> bool:
    """Return whether `database` is missing or outdated, after waiting for any client that is still creating it."""
    while database.exists() and _is_outdated(database):
        if not 0 <= time.time() - database.stat().st_mtime < MIN_IDLE_SECONDS:
            return True
        time.sleep(0.2)
    return not database.exists()


def _read_revision(connection: sqlite3.Connection) -> str:
    has_version = connection.execute("select 1 from sqlite_master where name = 'alembic_version'").fetchone()
    row = connection.execute("select version_num from alembic_version").fetchone() if has_version else None
    return row[0] if row else ""


def _is_outdated(database: Path) -> bool:
    from mlflow.store.db.utils import ScriptDirectory, _get_alembic_config

    with closing(sqlite3.connect(database, timeout=60)) as connection:
        stored_revision = _read_revision(connection)
    revisions = [step.revision for step in ScriptDirectory.from_config(_get_alembic_config("")).walk_revisions()]
    if stored_revision and stored_revision not in revisions:
        raise StopwellError(f"{database} was written by a newer MLflow. Run: pip install --upgrade mlflow")
    return stored_revision != revisions[0]


def _migrate_database(database: Path) -> None:
    """Create or upgrade `database` with this MLflow's schema. A copy is changed, since a kill would corrupt it."""
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables, _upgrade_db

    temporary = database.with_name(f"{database.name}.part")
    exists = database.exists()
    temporary.unlink(missing_ok=True)
    Path(f"{temporary}-journal").unlink(missing_ok=True)
    if not exists:
        Path(f"{database}-journal").unlink(missing_ok=True)
    with closing(sqlite3.connect(temporary)) as copy:
        if exists:
            with closing(sqlite3.connect(database, timeout=60)) as original:
                original.backup(copy)
        copy.execute("pragma synchronous = off")
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: copy)
        has_runs = copy.execute("select 1 from sqlite_master where name = 'runs'").fetchone()
        if has_runs:
            _write_backup(database, copy)
            _upgrade_db(engine)
        elif exists:
            _initialize_tables(engine)
        else:
            _create_schema(copy, lambda: _initialize_tables(engine))
    if not exists:
        database.touch(exist_ok=False)
    with closing(sqlite3.connect(temporary)) as copy, closing(sqlite3.connect(database, timeout=60)) as original:
        copy.backup(original)  # This is one transaction, so a client may have the file open.
    temporary.unlink()


def _create_schema(connection: sqlite3.Connection, initialize: Callable[[], None]) -> None:
    """Give the empty database `connection` the schema that `initialize` creates.

    That replays every migration of MLflow, which takes seconds, so the result is kept in the user's cache.
    """
    template = user_cache_path("stopwell") / f"mlflow-{version('mlflow')}.db"
    with suppress(OSError, MemoryError, sqlite3.Error), closing(sqlite3.connect(":memory:")) as source:
        source.deserialize(template.read_bytes())
        if source.execute("pragma quick_check").fetchone() == ("ok",) and _read_revision(source):
            source.backup(connection)
            return
    initialize()
    with suppress(OSError):
        write_bytes(template, connection.serialize())


def _write_backup(database: Path, source: sqlite3.Connection) -> None:
    """Copy `source` beside `database`, since an older MLflow cannot open the migrated store."""
    backup = database.with_name(f"{database.name}.{time.strftime('%Y%m%d-%H%M%S')}.backup")
    with closing(sqlite3.connect(backup)) as target:
        source.backup(target)
    print(f"Migrating {database} to the schema of this MLflow. The original is kept as {backup.name}.", file=sys.stderr)


def _relocate_artifacts(database: Path) -> None:
    """Point Stopwell's artifacts at the project's current directory.

    MLflow stores absolute paths and has no call that changes them, so a moved or copied project would read and write
    at its old location.
    """
    new_root = f"{format_artifact_root(database.parent)}/"
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        is_stopwell_experiment = f"experiment_id in ({STOPWELL_EXPERIMENTS})"
        query = f"select experiment_id, artifact_location from experiments where {is_stopwell_experiment}"
        for experiment_id, location in connection.execute(query).fetchall():
            match = re.fullmatch(f"({LOCAL_ROOT}){experiment_id}", location or "")
            if not match or match[1] == new_root:
                continue
            values = {"root": f"{new_root}{experiment_id}", "old": location, "length": len(location)}
            for table, column, condition in LOCATIONS:
                connection.execute(
                    f"update {table} set {column} = :root || replace(substr({column}, :length + 1), '\\', '/') "
                    f"where substr({column}, 1, :length) = :old and {condition} "
                    f"and substr({column}, :length + 1, 1) in ('', '/', '\\')",
                    values,
                )
