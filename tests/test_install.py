"""The package works outside its checkout with its declared dependencies, which the lock pins."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import run_python, write_benchmark, write_images

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LOCK_FILE = ROOT / "requirements-lock.txt"
RUNTIME_EXTRAS = sorted(PYPROJECT["project"]["optional-dependencies"].keys() - {"dev"})


def list_requirements(*extras):
    """The requirement strings of the package and of `extras`, without self-references."""
    project = PYPROJECT["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [line for line in project["dependencies"] + optional if not line.startswith("attncache")]


def read_lock_file():
    """Map each package to its pinned version and the packages that require it."""
    pins = {}
    for line in LOCK_FILE.read_text().splitlines():
        if not line.startswith("#"):
            match = re.fullmatch(r"([\w-]+)==(\S+)(?: ; [^#]+)? +# via (.+)", line)
            assert match, f"expected NAME==VERSION, got {line!r}"
            pins[match[1]] = (match[2], match[3].split(", "))
    return pins


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=ROOT, check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def run_installed(request, wheel, tmp_path_factory):
    """A function that runs a command line in a new environment with attncache and no extras."""
    environment = tmp_path_factory.mktemp("environment")
    requirement = wheel if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    run_uv("venv", "--python", sys.executable, environment)
    run_uv("pip", "install", "--python", environment / "bin/python", requirement)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run_command(command, directory):
        program, *arguments = shlex.split(command)
        executable = environment / "bin" / program
        subprocess.run([executable, *arguments], cwd=directory, env=variables, check=True)

    return run_command


def test_every_import_is_a_declared_dependency():
    declared = {Requirement(line).name for line in list_requirements(*RUNTIME_EXTRAS)}
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", alias.name) for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"attncache"}:
        assert {canonicalize_name(name) for name in providers[module]} & declared, module


def test_dependencies_have_only_lower_bounds():
    for line in list_requirements(*RUNTIME_EXTRAS, "dev"):
        assert [specifier.operator for specifier in Requirement(line).specifier] == [">="], line


def test_lock_file_matches_pyproject():
    pins = read_lock_file()
    lines = list_requirements(*RUNTIME_EXTRAS, "dev") + PYPROJECT["build-system"]["requires"]
    requirements = [Requirement(line) for line in lines]
    direct = {
        name for name, (_, parents) in pins.items() if "attncache (pyproject.toml)" in parents
    }
    assert direct == {requirement.name for requirement in requirements}, "run `make lock`"
    for requirement in requirements:
        version, _ = pins[requirement.name]
        assert version in requirement.specifier, (
            f"{requirement} excludes {version}; run `make lock`"
        )


def test_lock_file_has_no_url_or_path():
    assert "/" not in LOCK_FILE.read_text()


def test_wheel_runs_tiny_demo(wheel, tmp_path):
    target = tmp_path / "site-packages"
    install_options = ["--no-deps", "--no-index", "--target", target]
    run_python("-m", "pip", "install", *install_options, wheel, check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}, "check": True}
    assert str(target) in run_python("-c", "import attncache; print(attncache)", **options).stdout
    demo = run_python("-m", "attncache", "demo", "--recipe", "tiny", **options)
    assert "report.html" in demo.stdout
    assert (tmp_path / "attncache-demo/report.html").stat().st_size > 100_000


@pytest.mark.slow
def test_clean_install_runs_main_commands(run_installed, tmp_path):
    write_images(tmp_path / "images", range(8))
    write_benchmark(tmp_path / "benchmark", (8, 9))
    for command in (
        "attncache extract images --cache cache --recipe quick-tiny",
        "attncache train --cache cache --source none --out run",
        "attncache eval run --benchmark folder --data benchmark",
        "attncache segment run images/00.png --classes 'background, cat, dog' --out masks",
    ):
        run_installed(command, tmp_path)
    assert list((tmp_path / "run/eval").glob("*.json"))
    assert (tmp_path / "masks/masks/00.png").exists()


@pytest.mark.slow
def test_clean_install_runs_readme_demo(run_installed, tmp_path):
    command = re.search(r"`(attncache demo[^`]*)`", (ROOT / "README.md").read_text())[1]
    run_installed(command, tmp_path)
    assert "dinov2" in (tmp_path / "attncache-demo/report.html").read_text()


@pytest.mark.slow
def test_suite_passes_with_minimum_versions(tmp_path):
    """Install each runtime dependency at its lower bound, which downloads several gigabytes."""
    pins = [line.replace(">=", "==") for line in list_requirements(*RUNTIME_EXTRAS)]
    linters = ("import-linter", "mypy", "ruff")
    tools = [line for line in list_requirements("dev") if not line.startswith(linters)]
    python = tmp_path / "environment/bin/python"
    run_uv("venv", "--seed", "--python", sys.executable, tmp_path / "environment")
    run_uv("pip", "install", "--python", python, "--editable", ROOT, *pins, *tools)
    # Released results identify images by their PNG bytes, which differ between Pillow versions.
    deselection = ["-k", "not version_1_result_is_read_and_reproduced"]
    parallelism = ["-n", "auto", "--maxprocesses=4", "--dist=loadfile"]
    subprocess.run([python, "-m", "pytest", *parallelism, *deselection], cwd=ROOT, check=True)
