"""The manual against the product: its links, its commands and its examples."""

import importlib.util
import inspect
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from markdown_it import MarkdownIt

from cake.cluster import topology
from cake.ctl import main
from cake.service.settings import MasterSettings, WorkerSettings

TOP = Path(__file__).parents[1]
PAGES = sorted([*TOP.glob("*.md"), *TOP.glob("docs/*.md")])
PROGRAMS = r"cakectl|cake-master|cake-worker|make|python|pytest|docker compose"
USUAL = "127.0.0.1:8080"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page, *kinds):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [t for block in blocks for t in (block, *(block.children or ())) if t.type in kinds]


def examples(page, language):
    return [fence.content for fence in tokens(page, "fence") if fence.info == language]


def anchors(page):
    parts = tokens(page, "heading_open", "inline")
    titles = [parts[place + 1].content for place, part in enumerate(parts) if part.tag[:1] == "h"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    found = [t.attrs.get("href") or t.attrs["src"] for t in tokens(page, "link_open", "image")]
    return [link.partition("#")[::2] for link in found if ":" not in link]


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    reached = {TOP / name for name, _ in links(TOP / "README.md")}
    assert set(PAGES) - reached <= {TOP / "README.md"}


def commands(script):
    """The words of each of our commands, without the shell's part."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for part in re.split(r"\0[|&;<>]+\0", "\0".join(words)):
            run = r"(?:(?:sudo|until|\w+=[^\0]*)\0)*(?:scripts/|\.venv/bin/)?"
            if found := re.fullmatch(rf"{run}((?:{PROGRAMS.replace(' ', chr(0))})\0.+)", part):
                yield found[1].split("\0")


def check_cakectl(arguments, whole):
    group = typer.main.get_command(main.application())
    context = typer.Context(group)
    if arguments[0] == "--socket":
        arguments = arguments[2:]
    if arguments[0] == "COMMAND":
        return
    command = group if arguments[0][0] == "-" else group.get_command(context, arguments.pop(0))
    if whole and "--help" not in arguments:
        command.make_context("cakectl", arguments, context)
    else:
        known = {flag for option in command.get_params(context) for flag in option.opts}
        assert {word for word in arguments if word.startswith("--")} <= known


def check(program, *arguments, whole):
    """A command in running text need not be `whole`."""
    if program == "cakectl":
        check_cakectl(list(arguments), whole)
    elif kind := {"cake-master": MasterSettings, "cake-worker": WorkerSettings}.get(program):
        kind.load(arguments, {})
    elif program == "make":
        makefile = (TOP / "Makefile").read_text()
        assert arguments[0] in re.search(r"\.PHONY:(.*)", makefile)[1].split()
        assert all(re.search(rf"\b{a.partition('=')[0]}\b", makefile) for a in arguments[1:])
    elif program == "python" and arguments[0] == "-m":
        assert importlib.util.find_spec(arguments[1])
    elif program == "pytest":
        paths = [word.partition("::")[0] for word in arguments if word.startswith("tests/")]
        assert all((TOP / path).exists() for path in paths)
    elif program == "docker":
        services = yaml.safe_load((TOP / "compose.yaml").read_text())["services"]
        assert {word for word in arguments if word.startswith("cu")} <= services.keys()


@each_page
def test_commands_are_accepted(page):
    inline = [t.content for t in tokens(page, "code_inline") if re.search(PROGRAMS, t.content)]
    for whole, scripts in ((True, examples(page, "sh")), (False, inline)):
        for words in commands("\n".join(scripts)):
            print(*words)
            check(*words, whole=whole)


@pytest.mark.parametrize(
    "line",
    [
        "sudo CAKE_X=1 scripts/cakectl load m --contest 8  # comment",
        "true && cakectl job one > out",
        "cakectl lode m",
        "cake-worker --api 127.0.0.1:1",
        "make tests",
        "make test PYTEST_ARG=-x",
        ".venv/bin/python -m benchmarks.nothing",
        "docker compose up cu12",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    [words] = commands(line)
    with pytest.raises(Exception):  # noqa: B017
        check(*words, whole=True)


def test_every_command_and_option_is_described_and_the_examples_in_help_are_accepted():
    manual = "".join(page.read_text() for page in PAGES)
    for name in MasterSettings.model_fields | WorkerSettings.model_fields:
        assert f"`--{name.replace('_', '-')}" in manual
    for module in main.MODULES:
        for command in importlib.import_module(f"cake.ctl.{module}").COMMANDS:
            assert f"`{command.__name__.replace('_', '-')}" in manual
            for words in commands(inspect.getdoc(command).partition("Examples:")[2]):
                check(*words, whole=True)


@each_page
def test_example_files_can_be_read(page):
    for language, read in {"json": json.loads, "toml": tomllib.loads}.items():
        for text in examples(page, language):
            assert read(text)
    for text in examples(page, "yaml"):
        assert topology.parse(text) if "layers:" in text else yaml.safe_load(text)


@pytest.mark.skipif(not shutil.which("curl"), reason="this needs curl")
def test_the_python_and_curl_examples_are_answered(site, tiny, capsys):
    def adapted(text):
        assert USUAL in text
        return re.sub(r'(model"?[=:] ?)"[^"]+"', r'\1"m"', text).replace(USUAL, master.address)

    master = site.master(tiny, "--context=64", name="attic", CAKE_ADMIN_TOKEN=site.key).healthy()
    for page in PAGES:
        for text in examples(page, "python"):
            exec(adapted(text), {})
            assert capsys.readouterr().out.strip(), text
        script = "".join(examples(page, "sh")).replace("\\\n", " ")
        for line in re.findall(r"^curl (.*)", script, re.MULTILINE):
            command = f"curl --silent --fail-with-body --noproxy '*' {adapted(line)}"
            done = subprocess.run(command, shell=True, env=master.environment, capture_output=True)
            assert done.returncode == 0, (line, done.stdout)
    assert master.node("attic")["build_choice"] == "cu129"
