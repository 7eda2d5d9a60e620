"""Every kind of teacher, by the name that recipes and `--teacher` use."""

from collections.abc import Iterable
from pkgutil import resolve_name

import torch

from attncache.core.config import validate_config
from attncache.core.errors import AttncacheError
from attncache.core.plugins import find_teacher_plugins
from attncache.core.settings import Recipe, get_teacher_kind
from attncache.extract.teachers.base import Teacher, TeacherConfig

TEACHERS: dict[str, str] = {
    "dino": "extract.teachers.dino:DinoTeacher",
    "crops": "extract.teachers.crops:CropsTeacher",
    "clip": "extract.teachers.clip:DenseClipTeacher",
    "activations": "extract.teachers.activations:ActivationsTeacher",
    "sd": "extract.teachers.sd:StableDiffusionTeacher",
    "sam": "extract.teachers.sam:SamTeacher",
    "ijepa": "extract.teachers.ijepa:IjepaTeacher",
    "dinoattn": "extract.teachers.ijepa:DinoAttentionTeacher",
    "segfix": "methods.segfix.teacher:SegFixTeacher",
}
"""The module and class of each kind. A module is imported only if a recipe names its kind."""


def get_teacher_class(name: str) -> type[Teacher]:
    kind = get_teacher_kind(name)
    if kind in TEACHERS:
        return resolve_name(f"attncache.{TEACHERS[kind]}")
    installed = find_teacher_plugins()
    if kind not in installed:
        raise AttncacheError(
            f"teachers.{name} has the unknown kind {kind!r}; expected one of "
            f"{', '.join([*TEACHERS, *installed])}, or a variant such as sd-mean."
        )
    return installed[kind].load()


def resolve_teacher_configs(recipe: Recipe, names: Iterable[str]) -> dict[str, TeacherConfig]:
    """Validate all teacher sections of `recipe`, and return the configs of `names`."""
    configs = {
        name: validate_config(get_teacher_class(name).settings, section, "teachers", name)
        for name, section in recipe.teachers.items()
    }
    try:
        return {name: configs[name] for name in names}
    except KeyError as error:
        raise AttncacheError(
            f"The recipe has no teacher {error}. Choose from {', '.join(configs)}, or define "
            "a variant, as in --set teachers.sd-mean.fusion=mean."
        ) from None


def load_teachers(recipe: Recipe, names: Iterable[str], device: torch.device) -> dict[str, Teacher]:
    configs = resolve_teacher_configs(recipe, names)
    return {name: get_teacher_class(name)(name, configs[name], recipe, device) for name in configs}
