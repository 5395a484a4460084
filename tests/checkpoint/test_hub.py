import shutil

from tests.hub import hub
from tests.models import save_gguf


def test_only_needed_files_are_fetched_and_then_no_hub_is_needed(site, tiny, tmp_path):
    repository = shutil.copytree(tiny, tmp_path / "repository")
    (repository / "pytorch_model.bin").write_text("not needed")
    with hub({"org/tiny": repository}, "hf_secret") as (url, sent):
        environment = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hf_secret"}
        workers = [site.worker(name, **environment) for name in "abc"]
        options = ["--no-local-worker", "--strategy=proportional"]
        master = site.master("org/tiny", *options, workers=workers, **environment).healthy()
        answer = master.complete()
    assert sorted(sent) == sorted(path.name for path in tiny.iterdir())
    assert "downloading model.safetensors" in [entry["event"] for entry in master.logs()]
    master.stop()
    master.start()
    assert master.healthy().complete() == answer
    assert "hf_secret" not in master.log_text()

    def last(worker, event):
        return max(entry["timestamp"] for entry in worker.logs() if entry["event"] == event)

    assert max(last(w, "assigned") for w in workers) < min(last(w, "ready") for w in workers)


def test_a_gguf_in_a_repository_and_the_errors_on_the_way_to_it(site, smol, tmp_path):
    save_gguf(tmp_path / "q.gguf", smol, ["Q4_K", "Q6_K"])
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"model_type": "mamba"}')
    with hub({"org/q": tmp_path, "org/other": tmp_path / "other"}, "t") as (url, sent):
        environment = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "t"}
        for model, message in [
            ("org/none", "set HF_TOKEN"),
            ("org/q", "name a GGUF file as REPO:FILE.gguf"),
            ("org/other", "unknown architecture 'mamba'"),
        ]:
            status, errors = site.master(model, **environment).refusal()
            assert (status, message in errors) == (1, True), errors
        master = site.master("org/q:q.gguf", **environment).healthy()
    assert list(master.complete("the", stream=True))[-1].choices[0].finish_reason == "length"
    assert sent == ["config.json", "q.gguf", "q.gguf"]  # its header, then all of it
