"""Calls and thumbnails in JupyterLab, on the scripted engine."""

from playwright.sync_api import expect
from support.kernels import scripted_setup

TOOLS = """
import asyncio, os, time
from PIL import Image
red = Image.new("RGB", (300, 200), "red")
async def quick():
    await asyncio.sleep(0)
    return "<b>bold</b>"
def slow(order: int):
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.02)
    raise KeyError(order)
"""


def test_calls_show_as_they_happen_and_stay_open_in_the_saved_output(lab):
    chat = '%%chat --tool quick --tool slow --image red\nOne moment.\nCALL quick {}\nCALL slow {"order": 7}'
    lab.create("tools.ipynb", scripted_setup() + TOOLS, chat, "%%chat other --each photo=[red]*5\nWhat is {{ photo }}?")
    lab.run_all()
    live = lab.live(1)
    expect(live.locator(".mlxn-call summary")).to_have_text(["quick() → <b>bold</b>", "slow(order=7) → running…"])
    expect(live.get_by_text("One moment.")).to_have_count(1)
    expect(lab.output(1)).to_contain_text("waiting")
    live.locator(".mlxn-call summary").first.click()
    (lab.folder / "go").touch()
    final = lab.final(1)
    expect(final.locator(".mlxn-call summary").last).to_have_text("slow(order=7) → Error: KeyError: 7")
    expect(final.locator(".mlxn-call[open]")).to_have_count(1)
    assert final.locator("img").evaluate("image => image.naturalWidth") == 160 and final.locator("b").count() == 0
    expect(lab.final(2).locator("td img:visible")).to_have_count(5)
