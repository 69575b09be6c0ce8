"""Takes the pictures in docs/, from JupyterLab with the real model."""

import tempfile
from pathlib import Path

from support import needs
from support.lab import start_lab

DOCS = needs.REPOSITORY / "docs"
SETUP = f'%load_ext mlx_notebook\n%config ChatMagics.model = "{needs.SMOL}"'
CHATS = [
    '%%chat trip --system "You are a travel guide. Be brief."\nList three things to see in Paris.',
    "%%chat trip\nWhich of those is a museum?",
    "%%chat code\nWrite a Python function that tests if a word is a palindrome.",
]
TICKETS = f"""import pandas as pd
tickets = pd.read_csv({str(needs.REPOSITORY / "notebooks" / "tickets.csv")!r})
intents = sorted(set(tickets.intent))
"""
PROMPTS = """prompts = {
    "question": "Is this about account, billing, delivery or returns?\\n{{ text }}",
    "order": "{{ text }}\\nLabel that message as account, billing, delivery or returns.",
}"""
COMPARE = """%%chat --each tickets --prompts prompts --among {{ intents }} --calibrate \\
  --expect "reply.text == intent"
{{ prompt }}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, start_lab(Path(folder), needs.chromium()) as lab:
        lab.create("chat.ipynb", SETUP, *CHATS, "%chat inspect trip", TICKETS + PROMPTS, COMPARE, "")
        lab.page.set_viewport_size({"width": 1000, "height": 1000})
        lab.command("application:toggle-left-area")
        cells = lab.page.locator(".jp-Notebook .jp-Cell")
        for index in (0, 1, 2):
            lab.run(index)
        lab.final(2)
        lab.run(3)
        lab.select(0)
        lab.live(3).get_by_text("This function works").wait_for()
        top, last = cells.first.bounding_box(), cells.nth(3).bounding_box()
        area = top | {"height": last["y"] + last["height"] + 8 - top["y"]}
        lab.page.screenshot(path=DOCS / "chat.png", clip=area)

        lab.command("apputils:change-theme", theme="JupyterLab Dark")
        for index in (4, 5, 6):
            lab.run(index)
        lab.final(6)
        lab.final(4).locator(".mlxn-token").nth(1).click()
        lab.final(4).locator(".mlxn-alternatives button").nth(1).click()
        cells.nth(4).screenshot(path=DOCS / "inspector.png")
        cells.nth(6).screenshot(path=DOCS / "sweep.png")
