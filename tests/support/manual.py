"""The examples in the README and the docs."""

import json
import re

import pytest

from tests.support.spec import ROOT

DOCUMENTED_URL = "http://127.0.0.1:8000"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    """Each fenced block in this language, as a test parameter."""
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(pattern.findall(page.read_text(encoding="utf-8")))
    ]


def session(text):
    """The command and the JSON answer of a console block."""
    command, answer = re.fullmatch(r"\$ (.*')\n(\{.*)", text, re.DOTALL).groups()
    return command.replace("\\\n", ""), json.loads(answer)


def holds(got, shown):
    """Whether an answer has all that the manual shows of it."""
    if isinstance(shown, dict):
        return all(holds(got[name], value) for name, value in shown.items())
    if isinstance(shown, list):
        return len(got) == len(shown) and all(map(holds, got, shown))
    return got == (shown if isinstance(shown, str | None) else pytest.approx(shown, rel=1e-9))
