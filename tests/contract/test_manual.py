"""Every example in the manual and in examples/, against the running service."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from gaussnode.cli import main
from gaussnode.errors import Code
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Settings
from tests.support.manual import DOCUMENTED_URL, PAGES, blocks, holds, session
from tests.support.spec import ROOT


@pytest.mark.parametrize("text", blocks("console"))
def test_a_curl_call_gives_the_answer_shown(http, text):
    command, shown = session(text)
    words = shlex.split(command)
    headers = dict([words[words.index("-H") + 1].split(": ")])
    assert holds(http.post(words[1].removeprefix(DOCUMENTED_URL), content=words[-1], headers=headers).json(), shown)


def test_the_readmes_two_commands_draw_a_band_that_holds(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for line, target in re.findall(r"^gaussnode (.*) > (\S+)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE):
        main(shlex.split(line))
        Path(target).write_text(capsys.readouterr().out)
    answers = pd.read_csv("answers.csv")
    assert 0.92 < answers["food"].between(answers["lower"], answers["upper"]).mean() < 0.98
    assert Path("band.png").stat().st_size


@pytest.mark.parametrize("text", blocks("python"))
def test_python_prints_what_its_comments_say(url, capsys, text):
    exec(text.replace(DOCUMENTED_URL, url), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", text)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("anomaly_scoring", r"benign: \d% flagged.*\nmalignant: [789]\d% flagged"),
        ("sensor_fusion", r"second 5: position within 1\.0 mm"),
        ("message_passing", r"sweep 10: cost 313\.22.*\n97% of the flowers"),
    ],
)
def test_an_example_script(url, monkeypatch, tmp_path, capsys, name, says):
    monkeypatch.setitem(os.environ, "GAUSSNODE_URL", url)
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert re.search(says, capsys.readouterr().out)


def test_the_manual_names_every_route_code_and_setting_and_its_links_hold():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = [*OPERATIONS, *Code.__args__, *(f"GAUSSNODE_{name.upper()}" for name in Settings.model_fields)]
    assert [name for name in names if f"`{name}`" not in text] == []
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
