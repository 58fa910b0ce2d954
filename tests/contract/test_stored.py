"""What users have stored must open, and mean the same, in every later version. Add files here; never edit one."""

import json
from pathlib import Path

import pytest

from tests.support.manual import holds

CASES = [case for file in sorted(Path(__file__).parent.glob("stored_*.json")) for case in json.loads(file.read_text())]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["route"])
def test_a_stored_gaussian_summary_or_model_gives_the_same_answer(http, case):
    assert holds(http.post(f"/v1/{case['route']}", json=case["request"]).json(), case["answer"])
