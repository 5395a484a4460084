import pytest

from cake.net.address import Address
from cake.service.secrets import read_cluster_key
from cake.service.settings import MasterSettings, UsageError


def test_flags_beat_the_environment_which_beats_the_file(tmp_path):
    path = tmp_path / "é c.toml"
    text = 'name = "file"\nalias = "file"\nmodel = "file"\nworkers = ["a:1", "[::1]:2"]\n'
    path.write_text(text + 'cache_size = "2GiB"\n', encoding="utf-8-sig", newline="\r\n")
    environment = {
        "CAKE_NAME": "env",
        "CAKE_ALIAS": "env",
        "CAKE_MODEL": "",
        "CAKE_NO_DISCOVERY": "1",
    }
    settings = MasterSettings.load(["--config", str(path), "--name", "flag"], environment)
    assert (settings.name, settings.alias, settings.model) == ("flag", "env", "file")
    assert settings.workers == (Address("a", 1), Address("::1", 2))
    assert (settings.cache_size, settings.no_discovery) == (2 << 30, True)


@pytest.mark.parametrize(
    ("arguments", "environment", "toml", "message"),
    [
        (["--modle=x"], {}, "", "did you mean '--model'"),
        ([], {}, "kv-tokens = 5", "did you mean 'kv_tokens'"),
        ([], {}, 'cluster_key = "x"', "CAKE_CLUSTER_KEY_FILE"),
        ([], {}, "name = ", "not valid TOML"),
        ([], {}, "context = 0", "context in .* cannot be 0"),
        ([], {"CAKE_DTYPE": "int4"}, "", "CAKE_DTYPE cannot be 'int4'.*'float32'"),
        (["--workers", "a:1,b"], {}, "", "'b' is not HOST:PORT"),
        (["--api"], {}, "", "--api: expected one argument"),
    ],
)
def test_mistakes_are_named(arguments, environment, toml, message, tmp_path):
    (tmp_path / "c.toml").write_text(toml)
    with pytest.raises(UsageError, match=message):
        MasterSettings.load(arguments, environment | {"CAKE_CONFIG": str(tmp_path / "c.toml")})


def test_a_key_file_as_notepad_saves_it(tmp_path, monkeypatch):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfq8Zr2kLm0pXw7vTn4bHs\r\n")
    monkeypatch.delenv("CAKE_CLUSTER_KEY", raising=False)
    monkeypatch.setenv("CAKE_CLUSTER_KEY_FILE", str(tmp_path / "key"))
    assert read_cluster_key() == "q8Zr2kLm0pXw7vTn4bHs"


@pytest.mark.parametrize("key", ["hunter2", "a" * 64, "0123456789" * 4, "abcabcabcabcabcabcabcd"])
def test_a_guessable_key_is_refused(key, monkeypatch):
    monkeypatch.setenv("CAKE_CLUSTER_KEY", key)
    with pytest.raises(UsageError, match="cakectl keygen") as caught:
        read_cluster_key()
    assert key not in str(caught.value)
