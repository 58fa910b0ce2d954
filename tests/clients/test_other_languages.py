import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.manual import DOCUMENTED_URL, blocks, holds, session

pytestmark = pytest.mark.clients


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_generated_typescript_client_type_checks_and_runs(url):
    folder = Path(__file__).with_name("typescript")
    assert "all calls passed" in output("npm", "test", cwd=folder, env=os.environ | {"GAUSSNODE_URL": url})
    # The generator itself allows for unknown headers.
    assert "unknown" not in (folder / "build/gaussnode.d.ts").read_text().replace("[name: string]: unknown", "")


@pytest.mark.parametrize("text", blocks("console"))
@pytest.mark.parametrize("options", ["", " --http2"])
def test_curl(url, text, options):
    command, shown = session(text)
    command += options
    assert holds(json.loads(output("sh", "-c", command.replace(DOCUMENTED_URL, url))), shown)


@pytest.mark.parametrize(
    ("language", "file", "command"),
    [("js", "main.mjs", ["node"]), ("go", "main.go", ["go", "run"]), ("java", "Main.java", ["java"])],
)
def test_a_snippet_prints_what_its_comment_says(url, tmp_path, language, file, command):
    ((text,),) = (each.values for each in blocks(language))
    (tmp_path / file).write_text(text.replace(DOCUMENTED_URL, url))
    assert output(*command, file, cwd=tmp_path).splitlines() == re.findall(r"\) ?;? // (.*)", text)
