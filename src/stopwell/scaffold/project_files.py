"""The files that `stopwell init` writes beside params.yaml: pinned requirements and the GitHub Actions workflow."""

import hashlib
import json
import re
import tempfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from wheel.wheelfile import WheelFile

from stopwell.core.code_hash import PACKAGE_DIRECTORY, get_library_versions

TEMPLATE_DIRECTORY = Path(__file__).with_name("files")
WORKFLOW = Path(".github/workflows/stopwell.yml")
URL_CREDENTIALS = r"(?<=https://)[^/]*@|(?<=http://)[^/]*@"


def read_template(name: str) -> str:
    return (TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8")


def render_workflow(study_path: str, python_version: str, installed: bool) -> str:
    """Return the workflow that posts `stopwell diff` on pull requests.

    `study_path` is relative to the repository root. `installed` is false only for Stopwell's own repository, which
    installs Stopwell from the checkout.
    """
    substitutions = {
        "__STUDY__": json.dumps(study_path),
        "__PYTHON__": python_version,
        "__PINS__": "requirements.txt" if installed else "constraints.txt",
        "__SOURCE__": "-r <(grep -E '^(stopwell|[./].*stopwell)' requirements.txt)" if installed else ".",
    }
    workflow = read_template("workflow.yml")
    for placeholder, value in substitutions.items():
        workflow = workflow.replace(placeholder, value)
    return workflow


def build_requirement_files() -> dict[str, bytes]:
    """Return, by relative path, a requirements.txt that pins Stopwell and the installed versions of its libraries.

    Unless Stopwell was installed from version control, the files include a wheel, since other users lack its source.
    """
    package = distribution("stopwell")
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    files = {}
    if vcs_info := origin.get("vcs_info"):
        url = re.sub(URL_CREDENTIALS, "", origin.get("url", ""))
        requirement = f"stopwell @ {vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    else:
        wheel_name, wheel_content = _build_wheel(package)
        requirement = f"./vendor/{wheel_name}"
        files[f"vendor/{wheel_name}"] = wheel_content
    libraries = [Requirement(line).name for line in package.requires or () if "extra ==" not in line]
    lines = [
        "# Install with `pip install -r requirements.txt`. A new version reruns the stages that use it.",
        requirement,
        *(f"{name.lower()}=={version}" for name, version in get_library_versions(libraries).items()),
    ]
    files["requirements.txt"] = "".join(f"{line}\n" for line in lines).encode()
    return files


def _build_wheel(package: Distribution) -> tuple[str, bytes]:
    """Return the file name and the content of a wheel of the running code. Its version includes a hash of the code."""
    paths = sorted(path for path in PACKAGE_DIRECTORY.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes() for path in paths}
    code_hash = hashlib.sha256(repr(files).encode()).hexdigest()[:10]
    version = f"{package.version.partition('+')[0]}+h{code_hash}"
    metadata = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    dist_info = {
        "METADATA": re.sub(r"(?m)^Version: .*", f"Version: {version}", metadata, count=1),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: stopwell\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": package.read_text("entry_points.txt") or "",
    }
    files |= {f"stopwell-{version}.dist-info/{name}": text.encode() for name, text in dist_info.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        wheel_path = Path(temporary_directory, f"stopwell-{version}-py3-none-any.whl")
        with WheelFile(wheel_path, "w") as wheel:
            for name, content in files.items():
                wheel.writestr(name, content)
        return wheel_path.name, wheel_path.read_bytes()
