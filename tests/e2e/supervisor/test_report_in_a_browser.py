"""Chromium lays the report out, on a phone and on a desk."""

import html
import json
import os
import re
import subprocess

import pytest
from support.logs import Story
from support.servers import require

from reknit.cli import main

pytestmark = pytest.mark.soak

# The report allows no script, so a page around it measures it.
FRAME = """<iframe srcdoc="{report}" style="width: {width}px; height: 9000px; border: 0"></iframe><script>
onload = () => {{
  const page = frames[0].document, texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT), squeezed = [];
  page.querySelectorAll("details").forEach(each => each.open = true);
  while (texts.nextNode()) {{
    const range = page.createRange(), text = texts.currentNode.data.trim();
    range.selectNode(texts.currentNode);
    const lines = range.getClientRects().length;
    if (lines > 2 && text.length / lines < 15) squeezed.push(text);
  }}
  const width = page.documentElement.scrollWidth, incidents = page.querySelectorAll(".incident").length;
  document.body.textContent = JSON.stringify({{width, incidents, squeezed}});
}};
</script>"""


@pytest.mark.parametrize("width", [320, 390, 601, 1280])
def test_nothing_is_squeezed_or_sticks_out(tmp_path, width):
    require("chromium", "chromium")
    story = Story().start(command=["python", "train.py", "--data", "/data/" + "x" * 90]).launch(3)
    story.train(30, metrics=lambda step: {"validation/accuracy": step / 30}).lose(0).add(3).train(30)
    story.lose(1, "worker 1 (node gpu-17, pid 4711) raised ValueError: bad shape at train.py:42", "Traceback " * 40)
    story.add(4).train(5).next_loop().train(1000).end()
    (folder := tmp_path / ("x" * 60)).mkdir()
    assert main(["report", str(story.write(folder))]) == 0
    frame = tmp_path / "frame.html"
    frame.write_text(FRAME.format(report=html.escape((folder / "report.html").read_text()), width=width))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    shown = subprocess.run([*command, frame.as_uri()], capture_output=True, text=True, check=True).stdout
    assert json.loads(re.search(r"<body>({.*})", shown)[1]) == {"width": width, "incidents": 2, "squeezed": []}
