"""Settings and keys as people really save them give the clean result, or name the cause."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.service.secrets import read_cluster_key
from cake.service.settings import MasterSettings, UsageError

KEY = "q8Zr2kLm0pXw7vTn4bHs"
ODD = ["~nobody-at-all/x", "\udce9", "a\0b", "nan", "inf", "-1", "1e999", "9" * 5000, "1e999GiB"]
OPTIONS = st.sampled_from(sorted(MasterSettings.model_fields))


@pytest.fixture
def key(monkeypatch):
    def key(**variables):
        for name in ("CAKE_CLUSTER_KEY", "CAKE_CLUSTER_KEY_FILE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(f"CAKE_CLUSTER_{name}", value)
        return read_cluster_key()

    return key


@pytest.mark.parametrize(
    "value", [f"{KEY}\r", f" {KEY}\n", f"\ufeff{KEY}", f'"{KEY}"', f"'{KEY}'\r"]
)
def test_a_key_from_an_env_file(key, value):
    """`docker run --env-file` and `$(cat key)` keep quotes, carriage returns and marks."""
    assert key(KEY=value) == KEY


@pytest.mark.parametrize("text", [KEY, f"\ufeff{KEY}\r\n", f"\n{KEY} \n\n", f'"{KEY}" \r\n'])
@pytest.mark.parametrize("naming", ["{}", "{}\r", '"{}"'])
def test_a_key_file(key, text, naming, tmp_path):
    (path := tmp_path / "ma clé").write_bytes(text.encode())
    assert key(KEY_FILE=naming.format(path)) == KEY


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (KEY.encode("utf-16"), "UTF-8"),
        (f"{KEY}\n{KEY[::-1]}".encode(), "one line"),
        (KEY.encode() + b"x" * 5000, "too long"),
        (b" " * (17 << 20), "over the limit"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_key(key, content, cause, tmp_path):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(UsageError, match=cause) as caught:
        key(KEY_FILE=str(tmp_path / "key"))
    assert KEY not in str(caught.value)


def test_a_key_that_is_not_text(key):
    with pytest.raises(UsageError, match="UTF-8"):
        key(KEY=f"{KEY}\udce9")
    with pytest.raises(UsageError, match="cannot read"):
        key(KEY_FILE="~nobody-at-all/key")


@pytest.mark.parametrize("spelling", ["{}", "{}\r", '"{}"', "'{}'\r"])
def test_settings_from_an_env_file(spelling, tmp_path):
    (config := tmp_path / "mes réglages.toml").write_text("context = 64")
    given = {"CAKE_CONFIG": config, "CAKE_NAME": "attic", "CAKE_MEMORY": "2 GiB", "CAKE_MODEL": ""}
    found = MasterSettings.load([], {name: spelling.format(v) for name, v in given.items()})
    assert (found.context, found.name, found.memory, found.model) == (64, "attic", 2 << 30, None)


def usable(found):
    """It can be logged, saved and handed to a child, and holds only finite numbers."""
    text = json.dumps(found.model_dump(), default=str, allow_nan=False, ensure_ascii=False)
    return text.encode() and "\\u0000" not in text


@pytest.mark.parametrize("value", ODD, ids=range(len(ODD)))
def test_odd_values_for_every_option(value):
    for option in ["config", *MasterSettings.model_fields]:
        with suppress(UsageError):
            assert usable(MasterSettings.load([], {f"CAKE_{option.upper()}": value})), option


@settings(max_examples=300)
@given(
    OPTIONS,
    st.sampled_from(["true", "1.5", "nan", "inf", "-3", "[]", "[[1]]", "[1]", "{}", "1979-05-27"])
    | st.sampled_from(["[" * 5000, "9" * 5000, '"\\u0000"', '""'])
    | st.text("\"'[]{}=.,a1 \\\n", max_size=8),
)
def test_any_toml_value(tmp_path_factory, option, value):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text(f"{option} = {value}")
    with suppress(UsageError):
        assert usable(MasterSettings.load(["--config", str(path)], {}))
