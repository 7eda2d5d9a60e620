"""Builders that several test modules share."""

import multiprocessing
import socket
import subprocess
import sys

import numpy as np
import torch
import typer
from PIL import Image

from attncache import extract_cache, load_recipe
from attncache.cli.app import app
from attncache.data.image import DecodedImage
from attncache.extract.teachers.registry import load_teachers

FORMATS = ["zarr", "webdataset"]
CPU = torch.device("cpu")


def make_image(seed, size=None):
    """Make a smooth random image. `size` (width, height) is derived from `seed` by default."""
    rng = np.random.default_rng(seed)
    size = size or tuple(rng.integers(40, 120, 2).tolist())
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    return coarse.resize(size, Image.Resampling.BICUBIC)


def write_images(directory, seeds):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        make_image(seed).save(directory / f"{seed:02}.png")
    return directory


def write_benchmark(directory, seeds):
    """Write a `folder` benchmark of 3 classes. Each mask has two halves and an ignored top row."""
    write_images(directory / "images", seeds)
    (directory / "masks").mkdir()
    (directory / "classes.txt").write_text("background\n<b>cat; kitten\n=dog\n")
    for seed in seeds:
        width, height = make_image(seed).size
        mask = np.full((height, width), seed % 3, np.uint8)
        mask[:, width // 2 :], mask[0] = (seed + 1) % 3, 255
        Image.fromarray(mask).save(directory / "masks" / f"{seed:02}.png")
    return directory


def make_decoded_image(seed=0, image=None):
    return DecodedImage(f"{seed}.png", image or make_image(seed), "")


def build_teacher(name, overrides=(), recipe="tiny"):
    return load_teachers(load_recipe(recipe, overrides), [name], CPU)[name]


def compute_teacher_output(model, image):
    return model([model.prepare(image)])[0]


def read_all_files(directory):
    """Map each relative path in `directory`, including hidden files, to its bytes."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_shard_files(directory):
    return sorted([*directory.glob("*/c.*"), *directory.glob("*/[0-9]*.tar")])


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def assert_same_values(cache, expected):
    assert (cache.ids, cache.skipped) == (expected.ids, expected.skipped)
    assert list(cache.fields) == list(expected.fields)
    for field in cache.fields:
        for image_id in cache.ids:
            actual = cache.read(field, image_id)
            np.testing.assert_array_equal(actual, expected.read(field, image_id), strict=True)


def start_process(function, *arguments, **options):
    """Run `function` in a new process, forked from a server that has preloaded the imports."""
    context = multiprocessing.get_context("forkserver")
    modules = ["attncache.extract.extract", "attncache.workflows.train", "torch.utils.tensorboard"]
    context.set_forkserver_preload([*modules, "torch._dynamo"])
    process = context.Process(target=function, args=arguments, kwargs=options, daemon=True)
    process.start()
    return process


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_extraction(images, cache, **options):
    return start_process(extract_cache, images, cache, device="cpu", **options)


def join_processes(*processes):
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def get_shard_stats(directory):
    """Map each shard to its inode and mtime, which change even on an identical rewrite."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in list_shard_files(directory)
    }


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def list_leaf_commands(command=None, parents=()):
    """Map the full name of each leaf command, such as `cache info`, to the command."""
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands"):
        return {" ".join(parents): command}
    commands = {}
    for name, child in command.commands.items():
        commands |= list_leaf_commands(child, (*parents, name))
    return commands
