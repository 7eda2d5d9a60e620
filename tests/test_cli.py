import errno
import json
import os
import re
import shutil
import signal
import tomllib
from pathlib import Path

import pytest
import typer

import attncache
from attncache.cli.app import SECTIONS, app
from tests.support import list_leaf_commands, run_python


@pytest.mark.parametrize("command", [[], ["extract"], ["train"], ["cache", "info"]])
def test_help_imports_no_heavy_library(command):
    result = run_python("-X", "importtime", "-m", "attncache", *command, "--help")
    assert (result.returncode, result.stdout[:16]) == (0, "Usage: attncache")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "PIL"}


def test_interpreter_shutdown_prints_nothing(tmp_path):
    """Triton, which torch imports, lists its objects as leaks unless they are collected at exit."""
    result = run_python(
        "-m", "attncache", "export", tmp_path, "--to", "onnx", "--out", tmp_path / "to"
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ")


def test_version_matches_pyproject(cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"attncache {project['version']}\n")


def test_help_lists_each_command_under_one_heading(cli):
    text = cli("--help")[1]
    listed = [name for names in SECTIONS.values() for name in names]
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    for title, names in SECTIONS.items():
        assert f"{title}:\n  {names[0]} " in text


def test_extract_then_info_then_train(cli, images_copy, tmp_path):
    (images_copy / "bad.jpg").write_text("not an image")
    cache = tmp_path / "cache"
    extract = ["extract", images_copy, "--cache", cache, "--recipe", "tiny", "--grid", 3]
    extract += ["--teacher", "dino", "--teacher", "crops", "--shard-size", 4]
    assert "bad.jpg" in cli(*extract)[0]
    assert "INCOMPLETE" in cli("cache", "info", cache)[1]
    status, text = cli(*extract, "--skip-broken")
    assert status == 0
    assert all(part in text for part in ("7 images", "9 x 24", "bad.jpg: ", "random weights"))

    info = json.loads(cli("cache", "info", cache, "--json")[1])
    assert (info["images"], info["grid"], info["draws"], info["complete"]) == (7, 3, 2, True)
    assert info["bytes"] == sum(path.stat().st_size for path in cache.glob("*/c.*"))

    train = ["train", "--source", "blur", "--steps", 2, "--holdout", 2, "--set", "train.lr=1e-4"]
    status, text = cli(*train, "--cache", cache, "--out", tmp_path / "run")
    assert (status, "before -> after" in text) == (0, True)
    live = ["--live", images_copy, "--recipe", "tiny", "--out", tmp_path / "live"]
    (images_copy / "bad.jpg").unlink()
    assert json.loads(cli(*train, *live, "--json")[1])["steps"] == 2
    assert re.search(r" 0\.7 .* 0\.3 ", cli("export", tmp_path / "run", "--to", "open-clip")[1])
    assert json.loads(cli("export", tmp_path / "live", "--to", "EVA", "--json")[1])["to"] == "eva"


def test_plan_convert_verify_repair_and_show(cli, images, cache, tmp_path):
    def run_cache_command(*arguments):
        """Run the `cache` command twice, and return its JSON and its text."""
        return json.loads(cli("cache", *arguments, "--json")[1]), cli("cache", *arguments)[1]

    plan, text = run_cache_command("plan", images, "--recipe", "tiny", "--cache", tmp_path / "new")
    assert (plan["images"], "fits:" in text, list(tmp_path.iterdir())) == (7, True, [])
    copy = tmp_path / "copy"
    info, text = run_cache_command(
        "convert", cache.path, copy, "--format", "WebDataset", "--compact"
    )
    assert (info["format"], info["compact"], "--recompute" in text) == ("webdataset", True, True)

    (copy / "sam/000001.tar").unlink()
    assert re.search(r"(?m)^sam .*1 shard: 1$", cli("cache", "info", copy)[1])
    result, text = run_cache_command("verify", copy)
    (item,) = result["damage"]
    assert (item["file"], item["problem"] in text) == ("sam/000001.tar", True)
    assert "missing" in item["problem"]
    assert cli("cache", "verify", copy)[0] == 1
    assert "--images" in cli("cache", "repair", copy)[0]
    assert " 1 file\n" in cli("cache", "repair", copy, "--images", images)[1]
    status, text = cli("cache", "verify", copy, "--recompute", 1, "--images", images)
    assert (status, ", 0 corrupt" in text, "target error" in text) == (0, True, True)
    result, text = run_cache_command("show", copy, "--out", tmp_path / "show", "--image", "02.png")
    assert (result["ids"], result["page"] in text) == (["02.png"], True)


def test_eval_segment_ablate_and_report(cli, cache, benchmark_directory, tmp_path):
    eval_options = ["--benchmark", "folder", "--data", benchmark_directory, "--protocol", "single"]
    out, run = tmp_path / "runs", tmp_path / "runs/sam/seed-0"
    text = cli("ablate", "--cache", cache.path, "--out", out, "--source", "sam", *eval_options)[1]
    assert re.search(r"1 run .* 3 results", text)
    assert re.search(r"(?m)^\w.* untrained", cli("report", out)[1])
    rows = json.loads(cli("report", out, "--json")[1])["rows"]
    scores = json.loads(cli("eval", run, *eval_options, "--json")[1])
    assert scores.keys() > {"miou", "boundary_f", "per_class", "images"}
    (row,) = (row for row in rows if (row["arm"], row["metric"]) == ("sam", "miou"))
    assert row["mean"] == pytest.approx(scores["miou"])
    text = cli("eval", run, *eval_options, "--set", "student.attention=qq")[1]
    assert "attention qq (overridden)" in text

    masks = [benchmark_directory / "images", "--out", tmp_path / "seg"]
    masks += ["--classes", benchmark_directory / "classes.txt"]
    masks += ["--set", "protocol.smooth=false", "--set", "protocol.background_words=false"]
    assert "7 images" in cli("segment", run, *masks, "--protocol", "single")[1]
    predictions = ["--predictions", tmp_path / "seg/masks", *eval_options]
    assert json.loads(cli("eval", *predictions, "--json")[1])["miou"] == scores["miou"]
    assert f"{scores['miou']:.2f}" in cli("eval", *predictions)[1]


def test_segment_needs_only_a_student_an_image_and_classes(cli, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, text = cli("segment", "tiny", images / "00.png", "--classes", "cat, dog")
    assert (status, "attncache-masks" in text) == (0, True)
    assert (tmp_path / "attncache-masks/masks/00.png").is_file()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("extract nowhere --cache c", "nowhere"),
        ("extract images/00.png --cache c", r"images/00\.png"),
        ("extract images --cache c --recipe huge", "'huge'"),
        ("extract images --cache c --recipe tiny --teacher clip", "'clip'"),
        ("extract images --cache c --recipe tiny --set teachers.sam.layer=1", r"\blayer\b"),
        ("extract images --cache c --recipe tiny --shard-size 0", "--shard-size"),
        ("extract images --cache images/00.png --recipe tiny", r"images/00\.png.* file"),
        ("train --source sam --out r", "--cache .*--live"),
        ("train --source sam --out r --cache images", r"images .*manifest\.json"),
        ("train --source dino --out r --live images --recipe tiny", "(?=.*dino).*attention"),
        ("cache info nowhere", r"nowhere .*manifest\.json"),
        ("cache info https://example.invalid/c", "s3://.*https://"),
        ("extract images --cache c --recipe tiny --format lmdb", "--format.*'lmdb'"),
        ("extract images --cache c --recipe tiny --part 5/4", "I/N"),
        ("extract images --cache c --recipe tiny --part 1", "I/N"),
        ("cache plan images --recipe tiny --teacher clip", "'clip'"),
        ("eval --benchmark voc21 --data images", "RUN.*--untrained"),
        ("eval --untrained tiny --benchmark voc21 --data images", "ImageSets"),
        ("eval --untrained tiny --benchmark voc --data images", "'voc'"),
        ("segment tiny images --out s", "--classes"),
        ("segment tiny images --out s --classes cat", r"(?=.*class).*\b1\b"),
        ("segment tiny images --out s --classes a,b --set protocol.threshold=0.2", "background"),
        ("ablate --cache c --out o --benchmark voc21", "--data"),
        ("report images", r"(?=.*images).*\bruns?\b"),
        ("export images --to tflite", "'tflite'"),
        ("export nowhere --to eva", "nowhere"),
        ("cache convert images c", r"images .*manifest\.json"),
    ],
)
def test_user_errors_exit_with_one_message(cli, images_copy, monkeypatch, arguments, pattern):
    monkeypatch.chdir(images_copy.parent)
    status, text = cli(*arguments.split())
    assert re.search(pattern, status)
    assert (status[:7], text) == ("Error: ", "")
    assert [path.name for path in images_copy.parent.iterdir()] == ["images"]


def test_preemption_signal_before_first_step_exits_with_75(cli, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "attncache.train.fit.Trainer", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    assert cli("train", "--cache", cache.path, "--source", "sam", "--out", tmp_path)[0] == 75


def test_every_command_help_has_example(cli):
    def has_example(name):
        after_usage = cli(*name.split(), "--help")[1].partition("\n")[2]
        return f"attncache {name}" in " ".join(after_usage.split())

    assert [name for name in list_leaf_commands() if not has_example(name)] == []


def test_disk_full_error_names_file_and_fix(cli, cache, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("attncache.train.log.print", raise_disk_full, raising=False)
    message = cli("train", "--cache", cache.path, "--source", "sam", "--out", tmp_path)[0]
    assert f"{tmp_path / 'metrics.jsonl'}" in message
    assert "disk space" in message


def test_main_commands_run_without_method_packages(benchmark_directory, tmp_path):
    package = tmp_path / "src/attncache"
    shutil.copytree(Path(attncache.__file__).parent, package)
    for method in ("segfix", "priming", "focus"):
        shutil.rmtree(package / "methods" / method)
    commands = [
        "extract data/images --cache cache --recipe tiny --teacher dino --teacher crops",
        "train --cache cache --source none --steps 1 --out runs/none",
        "eval runs/none --benchmark folder --data data --protocol single",
        "segment runs/none data/images/00.png --classes cat,dog --out masks",
        "report runs",
    ]
    script = f"""
import attncache.cli.app as cli
assert cli.__file__.startswith({str(package)!r})
for command in {commands}:
    assert not cli.app(command.split(), standalone_mode=False)
"""
    result = run_python(
        "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(package.parent)}
    )
    assert result.returncode == 0, result.stderr
    assert "miou" in (tmp_path / "runs/report.csv").read_text().lower()
