"""The contract that training, evaluation and priming require of every student family."""

from typing import get_protocol_members

import pytest
import torch

from attncache import load_recipe
from attncache.models.mpvit.student import MpvitStudent
from attncache.models.student import Student, VitStudent

VITS = [
    "eva02_base_patch16_clip_224",
    "eva02_large_patch14_clip_224",
    "eva02_small_patch14_224",
    "vit_base_patch16_clip_quickgelu_224",
    "vit_base_patch16_224",
    "vit_base_patch14_reg4_dinov2",
]
STUDENTS = [
    *((model, attention) for model in VITS for attention in ("qq", "csa", "calibrated")),
    ("vit_base_patch16_siglip_224", "plain"),
    ("mpvit_tiny", None),
]


@pytest.fixture(params=STUDENTS, ids=str)
def student(request):
    model, attention = request.param
    if attention is None:
        return MpvitStudent.from_recipe(load_recipe("tiny", {"mpvit.model": model}))
    settings = {"model": model, "attention": attention, "options": {"img_size": 56}}
    return VitStudent(load_recipe("tiny", {"student": settings}).student)


def test_student_satisfies_protocol(student):
    assert all(hasattr(student, member) for member in get_protocol_members(Student))
    images = torch.randint(256, (2, 3 * student.patch, 5 * student.patch, 3), dtype=torch.uint8)
    pixels = student.normalise(images)

    # It starts frozen, and its per-patch features are independent of the other images.
    features = student(pixels)
    assert features.dense.shape == (2, 15, 16) and not features.dense.requires_grad
    assert {context.shape[:2] for context in features.context} == {(2, 15)}
    torch.testing.assert_close(student(pixels[1:]).dense, features.dense[1:], atol=1e-4, rtol=1e-4)

    # Exactly the parameters that the output uses are trained, as DDP requires.
    student.unfreeze()
    trained = {name for name, value in student.named_parameters() if value.requires_grad}
    student.requires_grad_(True)
    dense, context = student(pixels)
    sum(x.square().sum() for x in (dense, *context)).backward()
    used = {name for name, value in student.named_parameters() if value.grad is not None}
    assert trained <= used
    assert not {name for name in used - trained if "blocks." in name}
    saved = {value.data_ptr() for value in student.get_weights().values()}
    assert {value.data_ptr() for value in student.parameters()} <= saved

    # A hook at any hook point affects the dense features.
    for module, channels, axis in student.get_hook_points().values():

        def scale_channels(module, inputs, x, channels=channels, axis=axis):
            return (x.movedim(axis, -1) * torch.arange(channels)).movedim(-1, axis)

        with module.register_forward_hook(scale_channels):
            assert not torch.allclose(student(pixels).dense, features.dense)
