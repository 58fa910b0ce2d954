"""Every example in the manual and in examples/, against the running service."""

import os
import re
import runpy
import shlex
import sys

import pytest

from gaussnode.errors import Code
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Settings
from tests.support.manual import DOCUMENTED_URL, PAGES, blocks, holds, session
from tests.support.spec import ROOT


@pytest.mark.parametrize("text", blocks("console"))
def test_a_curl_call_gives_the_answer_shown(http, text):
    command, shown = session(text)
    words = shlex.split(command)
    assert holds(http.post(words[1].removeprefix(DOCUMENTED_URL), content=words[-1]).json(), shown)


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
        ("csv_to_band", r"9\d% of 133 points"),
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
