"""Download the tests of the installed upstream releases into a folder, and swap their imports for ours."""

import ast
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path, PurePosixPath

import sb3_shapefix

FOLDERS = {"stable_baselines3": "sb3", "sb3_contrib": "contrib"}
RENAMED = {("sb3_contrib.common.maskable.evaluation", "evaluate_policy"): "evaluate_maskable_policy"}


def swap_imports(source: str) -> str:
    """Follow each import of an upstream name that we export with an import of ours. Line numbers stay."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in FOLDERS:
            names = [
                f"{RENAMED.get((node.module, alias.name), alias.name)} as {alias.asname or alias.name}"
                for alias in node.names
                if alias.name in sb3_shapefix.__all__
            ]
            if names:
                line, end = lines[node.end_lineno - 1], node.end_col_offset
                lines[node.end_lineno - 1] = f"{line[:end]}; from sb3_shapefix import {', '.join(names)}{line[end:]}"
    return "\n".join(lines)


def download(package: str) -> dict[PurePosixPath, str]:
    """The tests and the pytest settings in the source distribution of ``package``, by their path inside it."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", package]
        subprocess.run([*pip, "--dest", folder, f"{package}=={version(package)}"], check=True)
        with tarfile.open(next(Path(folder).iterdir())) as archive:
            members = {PurePosixPath(*PurePosixPath(member.name).parts[1:]): member for member in archive}
            return {
                path: archive.extractfile(member).read().decode()
                for path, member in members.items()
                if path.match("tests/test_*.py") or str(path) == "pyproject.toml"
            }


def main(root: Path) -> None:
    for package, name in FOLDERS.items():
        files = download(package)
        settings = files.pop(PurePosixPath("pyproject.toml"))
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "__init__.py").touch()  # the two suites have files of the same name
        if package == "stable_baselines3":  # its warning filters include those of sb3-contrib
            (root / "pyproject.toml").write_text(settings, encoding="utf-8")
        for path, source in files.items():
            swapped = swap_imports(source)
            if swapped == source:
                print(f"Left out {name}/{path.name}: it imports nothing that this package replaces")
            else:
                (root / name / path.name).write_text(swapped, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
