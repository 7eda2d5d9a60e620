"""A second model's scores, mixed into the dense CLIP's features."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from attncache import AttncacheError, extract_cache, load_recipe, train_student
from attncache.extract.teachers import ensemble
from attncache.extract.teachers.ensemble import fit_projection, list_common_nouns
from attncache.models import prompts
from attncache.models.text import encode_prompts
from tests.support import CPU, build_teacher

SECTION = "teachers.clip.ensemble"


def extract_dense_features(images, path, overrides):
    cache = extract_cache(images, path, recipe="quick-tiny", teachers=["clip"], overrides=overrides)
    features = torch.cat([torch.tensor(cache.read("clip", name)) for name in cache.ids]).float()
    return features[features.any(1)]


def test_projection_matches_numpy_ridge_regression():
    rng = np.random.default_rng(0)
    source, target = rng.normal(1, 1, (50, 7)), rng.normal(2, 1, (50, 5))
    centred = target - target.mean(0)
    ridge = (ensemble.RIDGE_PENALTY * (centred**2).sum() / 5) ** 0.5 * np.eye(5)
    right_side = np.vstack([source - source.mean(0), np.zeros((5, 7))])
    expected = np.linalg.lstsq(np.vstack([centred, ridge]), right_side, rcond=None)[0].T
    actual = fit_projection(torch.tensor(source), torch.tensor(target))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_mixed_features_give_average_scores_of_both_models(monkeypatch):
    monkeypatch.setattr(ensemble, "RIDGE_PENALTY", 1e-9)
    recipe = load_recipe("quick-tiny", {f"{SECTION}.words": 8})  # few enough for an exact fit
    config = ensemble.EnsembleConfig(**recipe.teachers["clip"]["ensemble"])
    mixer = ensemble.Ensemble(config, recipe.student, SECTION, CPU, torch.float32)
    generator, grid = torch.Generator().manual_seed(0), recipe.view.get_grid((64, 48))
    pixels = torch.randint(256, (2, 48, 64, 3), generator=generator, dtype=torch.uint8)
    features = normalize(torch.randn(2, grid.tokens, 16, generator=generator), dim=-1)

    def compute_scores(features, model):
        texts = encode_prompts(model, [f"a photo of a {word}." for word in mixer.words], CPU)
        texts = normalize(texts, dim=-1)
        return features @ (texts - texts.mean(0)).T

    second = compute_scores(mixer.compute_dense_features(pixels, grid), mixer.model.config)
    average = 0.55 * compute_scores(features, recipe.student) + 0.45 * second
    actual = compute_scores(mixer(features, pixels, grid), recipe.student)
    torch.testing.assert_close(
        normalize(actual, dim=-1), normalize(average, dim=-1), atol=1e-3, rtol=0
    )


def test_ensemble_with_itself_changes_nothing(images, tmp_path):
    student = load_recipe("quick-tiny").student.to_dict()
    no_windows = {"teachers.clip.window_stride": None}
    itself = {f"{SECTION}.{key}": value for key, value in student.items()} | {f"{SECTION}.grid": 4}
    alone = normalize(
        extract_dense_features(images, tmp_path / "a", no_windows | {SECTION: False}), dim=-1
    )
    torch.testing.assert_close(
        extract_dense_features(images, tmp_path / "b", no_windows | itself),
        alone,
        atol=2e-3,
        rtol=0,
    )
    assert (extract_dense_features(images, tmp_path / "c", no_windows) - alone).abs().max() > 0.1


def test_field_identity_includes_weight_and_vocabulary(images, tmp_path, monkeypatch):
    options = {"recipe": "quick-tiny", "teachers": ["clip"]}
    extract_cache(images, tmp_path, limit=2, **options)
    with pytest.raises(AttncacheError, match=r"ensemble\.share\D+0\.45\D+0\.2"):
        extract_cache(images, tmp_path, overrides={f"{SECTION}.share": 0.2}, **options)
    monkeypatch.setattr(
        ensemble, "list_common_nouns", lambda count: list_common_nouns(count + 1)[1:]
    )
    with pytest.raises(AttncacheError, match=r"ensemble.vocabulary"):
        extract_cache(images, tmp_path, **options)


def test_training_cannot_disable_cached_ensemble(images, tmp_path):
    without = {SECTION: False}
    mixed = extract_cache(images, tmp_path / "mixed", recipe="quick-tiny", limit=2)
    with pytest.raises(AttncacheError, match=r"ensemble\.share\D+0\.45\D+unset"):
        train_student(mixed.path, tmp_path / "run", source="none", overrides=without)
    unmixed = extract_cache(
        images, tmp_path / "unmixed", recipe="quick-tiny", limit=2, overrides=without
    )
    assert (
        train_student(unmixed.path, tmp_path / "run", source="none", overrides=without).steps == 2
    )


def test_random_second_model_marks_field_as_random():
    field = build_teacher("clip", recipe="quick-tiny").field
    real_student = field.copy_with_updates(recipe=field.recipe | {"student": {"weights": "hf:a/b"}})
    assert real_student.weights == "hf:a/b" and real_student.random_weights
    assert not field.copy_with_updates(recipe={"student": {"weights": "hf:a/b"}}).random_weights


def test_missing_text_tower_error_names_setting(images, tmp_path):
    with pytest.raises(AttncacheError, match=f"--set {SECTION}=false"):
        extract_dense_features(images, tmp_path, {"student.projection": 0})


def test_missing_weights_error_names_setting(images, tmp_path):
    with pytest.raises(AttncacheError, match=f"--set {SECTION}.weights=PATH"):
        extract_dense_features(
            images, tmp_path / "cache", {f"{SECTION}.weights": tmp_path / "absent.safetensors"}
        )


def test_vocabulary_is_common_nouns_and_embedded_once(monkeypatch):
    words, student = list_common_nouns(1000), load_recipe("quick-tiny").student
    assert len(set(words)) == 1000 and {"dog", "tree", "window", "bread"} <= set(words)
    first = prompts.compute_vocabulary_queries(student, words[:9], "student", CPU, torch.float32)
    monkeypatch.delattr(prompts, "read_text_tower")
    again = prompts.compute_vocabulary_queries(student, words[:9], "student", CPU, torch.float32)
    assert torch.equal(first, again)
