"""What a user does on the page, and sees there."""

import csv
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.server import eventually

VIEWS = ["anomaly", "mixture", "regression", "volatility"]
# The limits of each example's axes, before the margin that the plot adds.
LIMITS = {"anomaly": [(40, 100), (0, 8)], "mixture": [(0, 100), (0, 64)], "regression": [(0, 100), (0, 64)]}
MARGIN = 0.03
_RECORD_LABELS = """
    const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
    Object.assign(CanvasRenderingContext2D.prototype, {
        clearRect(...box) { window.labels = []; clearRect.apply(this, box) },
        fillText(text, ...at) { window.labels.push(String(text)); fillText.call(this, text, ...at) },
    });
    addEventListener("copy", (event) => (window.copied = event.clipboardData.getData("text/plain")));
"""


@dataclass
class User:
    page: Any
    folder: Path
    downloads: Path

    def visit(self, url):
        self.page.add_init_script(_RECORD_LABELS)
        self.page.goto(url)
        return self

    def read(self, selector):
        self.page.wait_for_selector("#view[aria-busy=false]")
        return self.page.inner_text(selector)

    def summary(self):
        return self.read("#summary")

    def message(self):
        return self.read("#message")

    def labels(self):
        """The text on the plot's axes."""
        self.summary()
        return self.page.evaluate("labels")

    def open(self, view):
        self.page.click(f"#{view}")
        return self.summary()

    def choose(self, content, name="table.csv"):
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        self.page.set_input_files("#file", self.folder / name)
        return self.summary()

    def pick(self, label, option):
        self.page.get_by_label(label, exact=True).select_option(label=option)
        return self.summary()

    def at(self, *values):
        """Where these values of an example are on the screen."""
        limits = LIMITS[self.page.get_attribute("[role=tab][aria-selected=true]", "id")]
        shares = ((value - low) / (high - low) for value, (low, high) in zip(values, limits, strict=True))
        across, up = ((share + MARGIN) / (1 + 2 * MARGIN) for share in shares)
        box = self.page.locator(".u-over").bounding_box()
        return round(box["x"] + box["width"] * across), round(box["y"] + box["height"] * (1 - up))

    def click(self, *values):
        self.page.mouse.click(*self.at(*values))
        return self.summary()

    def download(self):
        """The rows of the answers, the header first."""
        self.summary()
        # Playwright is not told of a download in Firefox, so the folder is watched.
        before = self._finished_downloads()
        self.page.click("#download")
        (path,) = eventually(lambda: self._finished_downloads() - before)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    def _finished_downloads(self):
        return {path for path in self.downloads.iterdir() if path.suffix in ("", ".csv") and path.stat().st_size}

    def answers(self):
        header, *rows = self.download()
        return dict(zip(header, zip(*rows, strict=True), strict=True))

    def run_copied(self, **variables):
        self.summary()
        self.page.click("#copy")
        commands, environment = self.page.evaluate("copied"), os.environ | variables | {"no_proxy": "*"}
        return subprocess.run("sh", input=commands, cwd=self.folder, env=environment, capture_output=True, text=True)

    def copied_result(self, **variables):
        done = self.run_copied(**variables)
        assert not done.stderr
        return json.loads(done.stdout)

    def screenshot(self, name):
        """Set SCREENSHOTS to a folder to keep them. In Firefox, Playwright adds a style that the page forbids."""
        if (folder := os.environ.get("SCREENSHOTS")) and self.page.context.browser.browser_type.name == "chromium":
            self.page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def numbers(cells):
    return np.array([cell or "nan" for cell in cells], float)
