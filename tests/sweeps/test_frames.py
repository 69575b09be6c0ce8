import pydantic

import mlx_notebook as mn

RESULTS = ["reply", "value", "passed", "error", "seed", "finish_reason"]
USAGE = ["prompt_tokens", "cached_tokens", "completion_tokens", "time_to_first_token", "tokens_per_second"]


class Ticket(pydantic.BaseModel):
    team: str
    error: bool


def test_an_input_named_like_a_result_gives_way_only_where_that_column_is_there(engine):
    row = {"reply": "mine", "reply_input": "also", "seed": 5, "size": "L", "prompt": "p", "model": "x"}
    runs = mn.Session("m").sweep("{{ reply }}!", [row], seed="{{ seed }}", score={"size": lambda r, row: len(r.text)})
    inputs = ["reply_input_input", "reply_input", "seed_input", "size_input"]
    assert list(runs.to_pandas()) == [*inputs, "prompt", "model", *RESULTS, "size"]
    table = runs.to_pandas(details=True)
    assert list(table) == [
        *inputs,
        "prompt_input",
        "model_input",
        *RESULTS,
        "size",
        "reason",
        "prompt",
        "model",
        *USAGE,
    ]
    wanted = {"reply_input_input": "mine", "reply": "mine!", "seed": 5, "size": 5, "prompt": "mine!", "model": "m"}
    assert table.iloc[0][list(wanted)].to_dict() == wanted
    assert (table.prompt_tokens[0], table.completion_tokens[0]) == (5, 1)


def test_expand_gives_a_column_for_each_field(engine):
    rows = [{"text": '{"team": "a", "error": true}', "team": "b"}, {"text": "FAIL", "team": "c"}]
    for schema in (Ticket, Ticket.model_json_schema()):
        table = mn.Session("m").sweep("{{ text }}", rows, schema=schema).to_pandas(expand=True)
        assert list(table) == ["text", "team_input", *RESULTS, "team", "error_field"]
        assert table.iloc[0][["team_input", "team", "error_field"]].tolist() == ["b", "a", True]
        assert table.team.isna().tolist() == [False, True]


def test_expand_gives_each_text_of_among_its_share_also_after_saving(engine, tmp_path):
    rows = [{"text": "good", "labels": ["good", "error"]}, {"text": "bad", "labels": ["bad", "good"]}]
    runs = mn.Session("m").sweep("{{ text }}", rows, among="{{ labels }}")
    runs.save(tmp_path / "runs.json")
    for sweep in (runs, mn.Sweep.load(tmp_path / "runs.json")):
        table = sweep.to_pandas(expand=True)
        assert list(table)[-3:] == ["good", "error_field", "bad"]
        assert table.good.tolist() == [reply.probs["good"] for reply in runs]
        assert table.error_field[0] == runs[0].probs["error"] and table.bad.isna().tolist() == [True, False]
