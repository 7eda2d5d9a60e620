import pytest

from attncache import AttncacheError, load_recipe
from attncache.core.recipe import BUILTIN_RECIPES


def test_default_is_b16_35_and_b16_16_differs_only_in_grid():
    assert load_recipe() == load_recipe("b16-35") != load_recipe("b16-16")
    assert load_recipe("b16-16") == load_recipe(overrides=["view.grid=16"])
    teachers = load_recipe("tiny", ["teachers.sd=false"]).teachers
    assert list(teachers) == ["dino", "crops", "sam", "ijepa"]


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_random_weights_reach_every_model(name):
    assert "hf:" not in load_recipe(name, random_weights=True).model_dump_json()


def test_files_extend_each_other_and_weights_are_relative_to_their_file(tmp_path):
    (tmp_path / "a.toml").write_text('extends = "tiny"\n[student]\nweights = "w/student.pt"')
    (tmp_path / "b.toml").write_bytes(b'\xef\xbb\xbfextends = "a.toml"\r\n\r\n[train]\r\nlr = 0.5')
    recipe = load_recipe(tmp_path / "b.toml", ["loss.kl_first = teacher", "train.epochs=9"])
    assert recipe.student.weights == str(tmp_path / "w" / "student.pt")
    assert (recipe.view.grid, recipe.train.lr, recipe.loss.kl_first) == (4, 0.5, "teacher")
    assert recipe.draws == 9


def test_variant_inherits_from_its_teacher():
    teachers = load_recipe("tiny", ["teachers.sd-mean.fusion=mean"]).teachers
    assert teachers["sd-mean"] == teachers["sd"] | {"fusion": "mean"} != teachers["sd"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "train.lrr"),
        ("train.flip=true", "train.flip"),
        ("train.lr=fast", "train.lr.*'fast'"),
        ("train.lr=nan", "train.lr"),
        ("view.grid=0", "view.grid"),
        ("train.lr", "section.key=value"),
        ("teachers.a/b.layers=[1]", "'a/b'"),
    ],
)
def test_bad_overrides_are_named(override, message):
    with pytest.raises(AttncacheError, match=message):
        load_recipe("tiny", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "r.toml"', "r.toml.*`extends`"),
        ("[train", "r.toml.*TOML"),
        ('extends = "x"', "'x'"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(AttncacheError, match=message):
        load_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("overrides", "options", "pattern"),
    [
        (["train.lr=1", "train.lr = 2"], {}, "train.lr=1.*train.lr=2"),
        (["train={lr=1}", "train.lr=2"], {}, "train.lr=1.*train.lr=2"),
        (["teachers.sd.size=64", "teachers.sd=false"], {}, "teachers.sd.size=64.*teachers.sd="),
        (["view.grid=8"], {"view.grid": 16}, "view.grid=8.*view.grid=16"),
    ],
)
def test_conflicting_values_are_rejected(overrides, options, pattern):
    with pytest.raises(AttncacheError, match=pattern):
        load_recipe("tiny", overrides, options=options)


def test_value_may_repeat_and_table_may_be_cleared_then_filled():
    overrides = ["train.lr=1", "train.lr=1.0", "student.options=false", "student.options.depth=2"]
    recipe = load_recipe("tiny", overrides)
    assert (recipe.train.lr, recipe.student.options) == (1, {"depth": 2})
