import pytest
from support.by_hand import ByHand, files_of, ids, make_model_want, text
from support.tiny import assert_matches_cold, reference

from mlx_notebook.engine.decoding.draft_credit import DraftCredit
from mlx_notebook.engine.decoding.drafts import MIN_DRAFT

pytestmark = pytest.mark.usefixtures("each_runner")
OPTIONS = {"max_tokens": 80, "temp": 1, "regex": "[a-z ]{90}"}


@pytest.mark.parametrize("spoil", [lambda id, at: id, lambda id, at: id + (at % 25 == 24)])
def test_a_previous_reply_saves_passes_and_changes_nothing(tiny, passes, spoil):
    plain = ids(ByHand(drafts=False).ask(tiny, "Write", **OPTIONS))
    passes.clear()
    engine = ByHand()
    drafted = engine.ask(tiny, "Write", draft=[spoil(id, at) for at, id in enumerate(plain)], **OPTIONS)
    assert ids(drafted) == plain and len(passes) < 40
    assert_matches_cold(reference(tiny), drafted.prompt_ids, drafted.tokens)
    turns = [("user", "Write"), ("assistant", text(drafted)), ("user", "More")]
    follow_up = engine.ask(tiny, [{"role": role, "content": content} for role, content in turns], max_tokens=4)
    assert follow_up.cached_tokens >= len(drafted.prompt_ids) + 79
    assert_matches_cold(reference(tiny), follow_up.prompt_ids, follow_up.tokens)


def test_text_copied_from_the_prompt_saves_passes_and_a_stop_still_cuts_it(tiny, monkeypatch, passes):
    passage = "Pack my box with five dozen liquor jugs, then quietly vex a grumpy wizard. END of story"
    make_model_want(monkeypatch, files_of(tiny).template.encode_marker(passage))
    feed = ByHand().ask(tiny, f"Copy: {passage}", stop="END")
    assert text(feed) == passage.partition("END")[0] and len(passes) < 25


def test_a_useless_draft_costs_almost_no_extra_work(tiny, passes):
    feed = ByHand().ask(tiny, "Write", draft=range(200, 280), **OPTIONS)
    # The reply repeats a few of its own letters by chance, and that is worth a short guess or two.
    assert sum(width for _, width in passes) <= len(feed.prompt_ids) + 80 + 2 * MIN_DRAFT


def copy_at_a_price(tiny, monkeypatch, passes, seconds_for_a_draft):
    """The sizes of the decode passes of a long reply that repeats itself, where a plain pass takes one second."""
    make_model_want(monkeypatch, [65 + at % 20 for at in range(400)])
    engine = ByHand(
        clock=lambda: sum(1 if size == 1 else seconds_for_a_draft(at) for at, (_, size) in enumerate(passes))
    )
    assert ids(engine.ask(tiny, "Hi", max_tokens=400)) == [65 + at % 20 for at in range(400)]
    return [size for _, size in passes[1:]]


def test_right_drafts_that_cost_more_time_than_they_save_stop(tiny, monkeypatch, passes):
    sizes = copy_at_a_price(tiny, monkeypatch, passes, lambda at: 25)
    assert 0 < sum(size > 1 for size in sizes) <= 4


def test_one_slow_draft_does_not_stop_the_rest(tiny, monkeypatch, passes):
    sizes = copy_at_a_price(tiny, monkeypatch, passes, lambda at: 1000 if at == 30 else 2)
    assert passes[30] != (1, 1) and len(sizes) < 60


def test_drafts_that_have_stopped_are_tried_again_and_resume_if_they_pay():
    credit, drafts = DraftCredit(), 0
    for _ in range(20_000):
        credit.count_plain_pass(1.0)
        if credit.allows_a_draft:
            credit.count_draft(12.0, tokens=2)
            drafts += 1
    assert 0.015 < drafts * 10 / 20_000 < 0.025
    while not credit.allows_a_draft:
        credit.count_plain_pass(1.0)
    credit.count_draft(2.0, tokens=9)
    credit.count_draft(2.0, tokens=1)
    assert credit.allows_a_draft


def test_a_cache_that_cannot_be_trimmed_is_never_drafted(family_model, passes):
    folder = family_model("lfm2")
    plain = ids(ByHand().ask(folder, "Write", **OPTIONS))
    assert ids(ByHand().ask(folder, "Write", draft=plain, **OPTIONS)) == plain
    assert passes[-79:] == [(1, 1)] * 79
