import json

import pytest

from attncache import AttncacheError
from attncache.data.labelled.classes import parse_classes

EXPECTED = [("cat", "kitten"), ("hot dog",), ("café",)]


@pytest.mark.parametrize(
    "content",
    [
        "cat; kitten\nhot dog\ncafé",
        "\ufeffcat;kitten\r\nhot dog\r\ncafé\r\n\r\n",
        "\n cat ; kitten \n\nhot\u00a0dog\t\n\ncafé\n",
        '"cat; kitten",\n"hot dog",\n“café”,\n,\n',
        "# Pets and more\n\ncat; kitten;\nhot dog;;\ncafé\n",
        "cat; kitten, hot dog, café\n",
        "cat, kitten\nhot dog\ncafé\n",
        "__ignore__\ncat; kitten\nhot dog\ncafé\n",
        "Pixel Value, Class\n2, café\n0, cat; kitten\n1, hot dog\n255, void\n",
        'name;R;G;B\n"cat; kitten";0;0;0\nhot dog;1;2;3\ncafé;4;5;6\n',
        "# label:color_rgb:parts:actions\ncat; kitten:0,0,0::\nhot dog:1,2,3:bun:\ncafé:4,5,6::\n",
    ],
)
def test_file_variants_give_same_classes(tmp_path, content):
    (tmp_path / "CLASSES.TXT").write_bytes(content.encode())
    assert parse_classes(str(tmp_path / "CLASSES.TXT")) == EXPECTED


def test_inline_variants_give_same_classes():
    for text in ("cat;kitten,hot dog,café", " cat; kitten , 'hot  dog', café, "):
        assert parse_classes(text) == parse_classes(["cat; kitten", "hot dog", "café"]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("Farm animals\n\ncow\npig\nhen\n", "Line 1.*'Farm animals'.*#"),
        ("My classes:\ncow\npig\n", "Line 1.*'My classes:'.*#"),
        ("Name\ncow\npig\n", "Line 1.*'Name'.*#"),
        ("sep=,\ncow\npig\n", "Line 1.*'sep='.*#"),
        ("```csv\ncow\npig\n```\n", "Line 1.*'```csv'.*#"),
        ('cow\n"guinea\npig"\n', "Line 2.*guinea"),
        ("0 cow\n1 pig\n", "Line 1.*'0 cow'.*id,name"),
        ("cow, 1\npig, 2\n", "Line 1"),
        ("name,kind\ncow,animal\npig,animal\n", "Line 1"),
        ("id,name\n1,cow\n2,pig\n", "'cow'.* 1.* 0"),
        ("id,name\n0,cow\n1,pig\ntotal,2\n", "Line 4"),
        ("cow:0,0,0::\npig\n", "Line 2"),
        ("cow:0,0E+00,0::\npig:1,2E+00,3::\n", "Line 1"),
        ("Pixel Value\n0\n1\n", "Line 1.*'Pixel Value'"),
        ("Pixel Value, Class\n", "0 class"),
        ("cow\nCow\n", "'Cow'"),
        ("cow; pig\n", "1 class"),
        ("", "0 class"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, content, pattern):
    (tmp_path / "classes.txt").write_text(content)
    with pytest.raises(AttncacheError, match=pattern):
        parse_classes(tmp_path / "classes.txt")


NAMES = ["cat; kitten", "hot dog", "café"]


@pytest.mark.parametrize(
    "content",
    [
        NAMES,
        {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]},
        {NAMES[1]: 1, NAMES[0]: 0, NAMES[2]: 2, "ignore": 255},
    ],
)
def test_json_variants_give_same_classes(tmp_path, content):
    for name in ("classes.json", "classes.txt"):
        (tmp_path / name).write_text(json.dumps(content))
        assert parse_classes(str(tmp_path / name)) == EXPECTED
    assert parse_classes(json.dumps(content)) == EXPECTED


def test_python_list_is_distinguished_from_bracketed_name():
    with pytest.raises(AttncacheError, match=r"--classes.*JSON"):
        parse_classes("['cat', 'dog']")
    assert parse_classes("[cat], dog") == [("[cat]",), ("dog",)]


@pytest.mark.parametrize(
    "content",
    [
        "[1, 2]",
        '["a", "b"',
        "7",
        '"ab"',
        '{"1": "a", "2": "b"}',
        '{"0": "a", "0": "b", "1": "c"}',
        '["a", "", "b"]',
        '[["a", "b"], ["c"]]',
        '[{"name": "a"}, {"name": "b"}]',
        '{"classes": ["a", "b"]}',
        '{"id2label": {"0": "a", "1": "b"}, "hidden_size": 8}',
    ],
)
def test_unsupported_json_is_rejected(tmp_path, content):
    (tmp_path / "classes.json").write_text(content)
    with pytest.raises(AttncacheError, match=r"classes\.json"):
        parse_classes(tmp_path / "classes.json")
