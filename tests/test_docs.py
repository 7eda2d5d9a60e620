"""The manual agrees with the code: its links, its lists of names, and its examples."""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from pydantic import BaseModel

import attncache
from attncache.core.recipe import BUILTIN_RECIPES
from attncache.core.settings import Recipe
from attncache.extract.teachers.registry import TEACHERS, get_teacher_class
from attncache.inference.protocols import EvalProtocol
from attncache.methods.focus.config import FocusRecipe
from attncache.methods.priming.train import PrimeRecipe
from attncache.methods.segfix.train import SegFixRecipe
from tests.support import list_leaf_commands, make_image, write_benchmark, write_images

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]

RUNNABLE_PAGES = (
    *("tutorial", "extraction", "inspection", "storage", "training", "segmenting", "export"),
    *("evaluation", "ablation", "extending", "cache-format", "segfix", "priming", "mpvit", "focus"),
)
PREREQUISITES = {"cache-format": ["storage"], "mpvit": ["extraction"]}
"""The pages whose outputs a page's examples read, besides those of the tutorial."""
EXPECTED_OUTPUTS = {
    "tutorial": ["masks/comparisons"],
    "segmenting": ["pets/classes.txt"],
    "ablation": ["runs/report.pdf"],
    "focus": ["cut/cutouts"],
}
SUBSTITUTIONS = {
    "--recipe quick": "--recipe quick-tiny",
    "--untrained quick": "--untrained quick-tiny",
    "--recipe b16-35": "--recipe tiny",
    "--recipe segfix-demo": "--recipe segfix-tiny",
    "--recipe focus-demo": "--recipe focus-tiny",
    "--recipe prime-demo": "--recipe prime-demo --steps 1 --batch-size 2",
    "--cache offsets": "--cache offsets --recipe tiny",
    "--batch-size 64": "--batch-size 2 --steps 1",
    "--holdout 50": "--holdout 1 --steps 1 --protocol single",
    "--repeats 3": "--repeats 1 --steps 1 --protocol single",
    "voc20 --data VOCdevkit": "voc20 --data VOCdevkit --data voc",
    "voc21": "folder",
}
"""Replacements that make a documented command fast and offline."""
CLUSTER_MARKERS = ("torchrun", "$SLURM", "s3://")


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_inline_tokens(page, *kinds):
    children = (child for token in parse_page(page) for child in token.children or ())
    return [child for child in children if child.type in kinds]


def list_anchors(page):
    parsed = parse_page(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    slugs = {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
    return slugs | set(re.findall(r'<a id="([^"]+)">', page.read_text(encoding="utf-8")))


def list_commands(block):
    lines = block.content.replace("\\\n", " ").splitlines() if block.info == "sh" else []
    return [line for line in lines if re.match(r"(torchrun .* -m )?attncache ", line)]


def split_arguments(line):
    words = shlex.split(line, comments=True)
    return words[words.index("attncache") + 1 :]


def list_documented_keys(page):
    """The keys in the first column of `page`'s tables. `.b` after `view.a` means `view.b`."""
    keys, section = set(), ""
    for row in re.findall(r"^\| (`[^|]*)\|", (DOCS / page).read_text(encoding="utf-8"), re.M):
        for name in re.findall(r"`([^`]+)`", row):
            keys.add(section + name if name.startswith(".") else name)
            section = section if name.startswith(".") else name.rpartition(".")[0]
    return keys


def iter_setting_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        sections = [k for k in kinds if hasattr(k, "model_fields") and issubclass(k, BaseModel)]
        if sections:
            yield from iter_setting_keys(sections[0], f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in find_inline_tokens(page, "link_open", "image"):
        url = link.attrs.get("href") or link.attrs["src"]
        file, _, anchor = url.partition("#")
        target = page.parent / file if file else page
        if "://" not in url and not (
            target.exists() and (not anchor or anchor in list_anchors(target))
        ):
            broken.append(url)
    assert not broken


def test_released_dense_head_anchor_exists():
    assert "read-outs" in list_anchors(DOCS / "method.md")


def test_readme_lists_every_page():
    linked = {link.attrs["href"] for link in find_inline_tokens(ROOT / "README.md", "link_open")}
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= linked


def test_api_page_lists_public_names():
    assert list_documented_keys("api.md") == set(attncache.__all__)


def test_recipes_page_lists_every_key():
    documented = list_documented_keys("recipes.md")
    expected = {*BUILTIN_RECIPES, *iter_setting_keys(Recipe)} - {"teachers"}
    for kind in TEACHERS:
        for name in get_teacher_class(kind).settings.model_fields:
            shared = f"teachers.*.{name}"
            expected.add(shared if shared in documented else f"teachers.{kind}.{name}")
    assert {key for key in documented if "." in key or key in BUILTIN_RECIPES} == expected


@pytest.mark.parametrize(
    ("page", "recipe"),
    [("segfix.md", SegFixRecipe), ("priming.md", PrimeRecipe), ("focus.md", FocusRecipe)],
)
def test_method_page_lists_its_settings(page, recipe):
    expected = {key for key in iter_setting_keys(recipe) if not key.startswith("teachers.")}
    assert expected <= list_documented_keys(page) | list_documented_keys("recipes.md")


def test_evaluation_page_lists_protocol_settings():
    documented = {
        code.content for code in find_inline_tokens(DOCS / "evaluation.md", "code_inline")
    }
    assert set(EvalProtocol.model_fields) - {"name", "version", "sliding"} <= documented


def test_every_command_parses():
    commands = list_leaf_commands()
    lines = [line for page in PAGES for block in parse_page(page) for line in list_commands(block)]
    assert lines
    for words in map(split_arguments, lines):
        length = 1 if words[0] in commands else 2
        name = " ".join(words[:length])
        commands[name].make_context(name, words[length:])


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The inputs that the manual assumes. `VOCdevkit` is a small `folder` benchmark."""
    root = tmp_path_factory.mktemp("examples")
    make_image(20).save(root / "image.jpg")
    write_images(root / "images", range(4))
    for split, seeds in (("train", (4, 5)), ("val", (2,))):
        benchmark = write_benchmark(root / "VOCdevkit" / split, seeds)
        (benchmark / "classes.txt").write_text("background\ncat\ndog\n")
    shutil.copytree(root / "VOCdevkit/val/images", root / "test-images")
    shutil.copytree(root / "VOCdevkit/val/masks", root / "predicted")
    for name in ("JPEGImages", "ImageSets/Segmentation"):
        (root / "voc" / name).mkdir(parents=True)
    make_image(2).save(root / "voc/JPEGImages/02.jpg")
    shutil.copytree(root / "VOCdevkit/val/masks", root / "voc/SegmentationClass")
    (root / "voc/ImageSets/Segmentation/val.txt").write_text("02\n")
    for split, seeds in (("train", (4, 5)), ("test", (6,))):
        for file in (write_benchmark(root / split, seeds) / "masks").iterdir():
            mask = np.asarray(Image.open(file))
            Image.fromarray(mask == mask[-1, 0]).save(file)
    return root


@pytest.fixture(scope="module")
def completed_pages():
    """The pages whose outputs are already in `example_directory`."""
    return set()


def run_examples(page_name, cli):
    """Run a page's commands, and each of its Python blocks in an empty namespace."""
    for block in parse_page(DOCS / f"{page_name}.md"):
        if block.info == "python":
            exec(compile(block.content, f"{page_name}.md", "exec"), {"__name__": page_name})
        for line in list_commands(block):
            if any(marker in line for marker in CLUSTER_MARKERS):
                continue
            for pattern, replacement in SUBSTITUTIONS.items():
                line = re.sub(rf"{pattern}(?!\S)", replacement, line)
            status, _ = cli(*split_arguments(line))
            assert status == 0, f"{page_name}.md: {line}"


@pytest.mark.parametrize("page_name", RUNNABLE_PAGES)
def test_page_examples_run(
    page_name, example_directory, completed_pages, cli, offline, monkeypatch
):
    monkeypatch.chdir(example_directory)
    for name in ("tutorial", *PREREQUISITES.get(page_name, ()), page_name):
        if name not in completed_pages:
            run_examples(name, cli)
            completed_pages.add(name)
    for path in EXPECTED_OUTPUTS.get(page_name, ()):
        assert Path(path).exists()


def test_teacher_example_extracts_when_pasted_alone(images, tmp_path, cli, monkeypatch):
    page = DOCS / "extending.md"
    blocks = [token.content for token in parse_page(page) if token.type == "fence"]
    source = next(block for block in blocks if "DenseTeacher" in block)
    project = tomllib.loads(next(block for block in blocks if "entry-points" in block))["project"]
    [(group, entry_points)] = project["entry-points"].items()
    [(teacher_name, target)] = entry_points.items()
    module_name = target.partition(":")[0]
    spans = [span.content for span in find_inline_tokens(page, "code_inline")]
    options = shlex.split(next(span for span in spans if span.startswith("--teacher")))

    site_packages, cache_path = tmp_path / "site-packages", tmp_path / "cache"
    dist_info = site_packages / f"{module_name}-1.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(f"Name: {module_name}\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(f"[{group}]\n{teacher_name} = {target}\n")
    (site_packages / f"{module_name}.py").write_text(source)
    monkeypatch.syspath_prepend(site_packages)
    status, _ = cli("extract", images, "--cache", cache_path, "--recipe", "tiny", *options)
    sys.modules.pop(module_name, None)

    assert status == 0
    cache = attncache.open_cache(cache_path)
    attention = cache.read(teacher_name, cache.ids[0]).astype(np.float32)
    np.testing.assert_allclose(attention.sum(-1), 1, atol=2e-3)
    np.testing.assert_array_equal(attention.diagonal(), attention.max(-1))
