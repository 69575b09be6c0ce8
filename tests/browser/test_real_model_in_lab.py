import nbformat
from playwright.sync_api import expect
from support.kernels import nbval
from support.needs import SMOL

SETUP = f'%load_ext mlx_notebook\n%config ChatMagics.model = "{SMOL}"\n%chat record live.jsonl'
ALL_STREAMING = """() => {
    const views = [...document.querySelectorAll(".mlxn-live")].filter((view) => view.querySelector(".mlxn-stop"));
    return views.filter((view) => view.querySelector(".mlxn-answer").textContent.trim()).length === 3;
}"""


def test_run_all_streams_three_sessions_at_once_then_saves_reopens_and_passes_nbval(lab):
    essays = [
        f"%%chat {topic} -t 0.7 --max-tokens 40\nWrite a long essay about {topic}."
        for topic in ("tides", "bread", "chess")
    ]
    path = lab.create("live.ipynb", SETUP, *essays, "%%chat tides --max-tokens 8\nIn one word?")
    lab.run_all()
    expect(lab.live(4)).to_contain_text("Queued behind tides turn 1", timeout=60_000)
    lab.page.wait_for_function(ALL_STREAMING)
    texts = [lab.final(index).locator(".mlxn-answer").inner_text() for index in (1, 2, 3, 4)]
    expect(lab.final(4).locator(".mlxn-footer")).to_contain_text("prompt tokens reused")

    lab.run(4, "%%chat tides --regex [a-z]{2000}\nGo on.")
    expect(lab.live(4).locator(".mlxn-answer")).to_contain_text("e", timeout=60_000)
    lab.live(4).get_by_role("button", name="Stop").click()
    expect(lab.final(4)).to_contain_text("Stopped. This turn is not in the history.")
    lab.run(4, "%%chat tides --max-tokens 8\nIn one word?")
    expect(lab.final(4)).not_to_contain_text("Stopped")

    lab.save()
    assert "widget" not in str([cell.outputs for cell in nbformat.read(path, 4).cells])
    lab.open("live.ipynb")
    assert [lab.final(index).locator(".mlxn-answer").inner_text() for index in (1, 2, 3, 4)] == texts
    for flags, summary in (
        ((), "4 replies replayed, 0 verified"),
        (("--chat-mode", "verify"), "0 replies replayed, 4 verified"),
    ):
        result = nbval(path, *flags)
        assert result.returncode == 0 and summary in result.stdout, result.stdout
