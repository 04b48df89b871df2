"""The HTML page, as headless Chromium lays it out."""

import html
import itertools
import json
import math
import os
import re
import shutil
import subprocess

import pytest
from conftest import BINARY

HOSTILE = '</title></svg><img src="x"><script>document.title = "run"</script>'
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom"""

# The page forbids scripts, so a parent page measures it.
MEASURE = """<script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const style = element => frames[0].getComputedStyle(element);
  const box = element => element.getBoundingClientRect();
  const sticksOut = element => {
    const [own, frame] = [box(element), box(element.closest("svg"))];
    return own.left < frame.left - 1 || own.right > frame.right + 1 || own.top < frame.top - 1;
  };
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    elements: all("*").length,
    foreign: all("script, img, link, iframe, [src], [href]").length,
    scrolls: page.documentElement.scrollWidth > frames[0].innerWidth,
    clipped: all("figure text, figure path[d*=M]").filter(sticksOut).map(element => element.outerHTML),
    paper: style(page.body).backgroundColor,
    inks: all("h1, h1 strong, .note, pre, td").map(element => style(element).color),
    levels: all(".legend rect").map(element => style(element).fill),
    dashes: all("figure")[0] && [...all("figure")[0].querySelectorAll("[class^=curve]")].map(
      element => style(element).strokeDasharray),
    onset: all("#heat .onset").map(element => box(element).left),
    hot: all("#heat rect:not(.heat0)").map(element => [box(element).left, box(element).width]),
    first: all("tr.first").map(element => element.textContent),
  });
};
</script>"""


def look(folder, is_dark=False):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert browser, "these tests need Chromium; make test installs it"
    page = html.escape((folder / "page.html").read_text())
    (folder / "parent.html").write_text(
        f'<meta charset="utf-8">{MEASURE}<iframe width="1000" height="800" srcdoc="{page}"></iframe>'
    )
    flags = [
        *FLAGS.split(),
        f"--user-data-dir={folder / 'profile'}",
        f"--blink-settings=preferredColorScheme={0 if is_dark else 1}",
        # Chromium does not start as root with its sandbox.
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    dom = subprocess.run(
        [browser, *flags, folder / "parent.html"], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.stdout, re.DOTALL)[1]))
    assert (seen["foreign"], seen["scrolls"], seen["clipped"]) == (0, False, [])
    return seen


def luminance(colour):
    channels = [int(channel) / 255 for channel in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def contrast(*colours):
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("is_dark", [False, True])
def test_a_divergence_is_readable_without_colour(shell, is_dark):
    train = [BINARY, "train", "--model", "lenet", "--num-steps", "40", "--generate-log"]
    subprocess.run([*train, "a"], cwd=shell.folder, check=True)
    flags = ["--inject", "bit-flip@25,tensor=fc1.weight.grad", "--check-frequency", "5"]
    subprocess.run([*train, "b", *flags], cwd=shell.folder, check=True)
    shell.run("compare a b --html page.html")
    seen = look(shell.folder, is_dark)

    for part in (
        "DIVERGED at step 25",
        "Loss",
        "Distance between the runs",
        "Step 25, in order",
        "check_frequency",
    ):
        assert part in seen["text"]
    assert "fc1.weight.grad" in seen["first"][0]
    assert min(left for left, _ in seen["hot"]) == pytest.approx(seen["onset"][0], abs=12)
    assert (luminance(seen["paper"]) < 0.1) == is_dark
    assert min(contrast(ink, seen["paper"]) for ink in seen["inks"]) >= 4.5
    lightness = [luminance(level) for level in seen["levels"]]
    assert lightness == sorted(lightness, reverse=not is_dark)
    assert min(itertools.starmap(contrast, itertools.pairwise(seen["levels"]))) > 1.3
    assert len(set(seen["dashes"])) == 2


def test_one_bad_step_in_100_000_shows_and_a_hostile_name_stays_text(shell):
    for name, bad_step in [("a", None), ("b", 77_777)]:
        losses = (
            {"step": step, HOSTILE: math.exp(-step / 5e4) + (step == bad_step)} for step in range(100_000)
        )
        (shell.folder / name).write_text("\n".join(map(json.dumps, losses)))
    shell.run("compare a b --html page.html")
    seen = look(shell.folder)

    ((left, width),) = seen["hot"]
    assert width >= 2.5
    assert left == pytest.approx(seen["onset"][0], abs=5)
    assert HOSTILE in seen["text"]
    assert seen["elements"] < 500
    assert (shell.folder / "page.html").stat().st_size < 100_000
