import shutil
from datetime import date
from pathlib import Path

import mlx.core as mx
import pytest
from support.needs import REPOSITORY
from support.tiny import FAMILIES, TEMPLATE, write_model, write_tokenizer

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.engine.runners.cpu.tuning import Tuning
from mlx_notebook.store.recording.file import RecordingFile

pytestmark = pytest.mark.slow

REQUESTS = [
    {"max_tokens": 40},
    {"max_tokens": 40, "temp": 0.8, "seed": 1, "top_k": 10},
    {"max_tokens": 40, "temp": 1, "seed": 2, "top_p": 0.8, "repetition_penalty": 1.3},
    {"max_tokens": 300, "temp": 1, "seed": 3, "regex": "[a-z]{290}"},
    {"temp": 1, "regex": "[a-c]{5}[d-f]{5}", "prefill": "a"},
    {"temp": 1, "regex": "[a-c]{5}!{5}", "stop": "!!"},
]


def run(path, mode, model):
    mn.record(path, mode)
    replies = [mn.Session(model).send("A shared question", **options) for options in REQUESTS]
    if mode == "verify":
        assert all(reply.error or feed_of(reply).ending.source == "verified" for reply in replies)
    return [reply.error or reply.text for reply in replies]


def change_weights(model, change):
    weights = {name: change(array) for name, array in mx.load(f"{model}/model.safetensors").items()}
    mx.eval(weights)
    mx.save_safetensors(f"{model}/model.safetensors", weights)


def four_bits(array):
    return (
        mx.dequantize(*mx.quantize(array, group_size=32, bits=4), group_size=32, bits=4) if array.ndim == 2 else array
    )


def edit_entries(path, change):
    mn.record(None)
    file = RecordingFile(path, date.today())
    entries = list(map(file.read().get, file.read().entries))
    for entry in entries:
        change(entry)
    file.keep_only(entries, file.day)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_verifies_its_own_replies_exactly(path, family_model, family):
    mn.configure(verify_tolerance=1e-3)
    assert run(path, "auto", family_model(family)) == run(path, "verify", family_model(family))


def test_a_reply_is_checked_in_one_pass_and_nothing_is_written(path, model, passes, each_runner):
    mn.record(path, "auto")
    text = mn.Session(model).send("Hi", regex="[a-z]{100}").text
    mn.record(None)
    before = path.stat().st_mtime_ns
    passes.clear()
    mn.record(path, "verify")
    assert mn.Session(model).send("Hi", regex="[a-z]{100}").text == text
    assert passes == [(1, 101)] and path.stat().st_mtime_ns == before


def test_recorded_in_float32_it_verifies_in_bfloat16(path, model, monkeypatch, on_mlx_lm):
    recorded = run(path, "auto", model)
    change_weights(model, lambda array: array.astype(mx.bfloat16))
    monkeypatch.setattr(Tuning, "is_on", False)
    assert run(path, "verify", model) == recorded
    assert mn.status().models[0].precision == "bfloat16"
    assert run(path.with_name("again.jsonl"), "auto", model) != recorded


def test_perturbed_weights_fail_with_the_token_its_context_and_the_margin(path, model):
    run(path, "auto", model)
    change_weights(model, lambda array: array + 0.05 * mx.random.normal(array.shape))
    for error in run(path, "verify", model)[:4]:
        assert isinstance(error, mn.RecordingError)
        for words in ("drifts at token", "the model now prefers", "by a margin of", "--regenerate"):
            assert words in str(error)


def test_four_bit_weights_fail_on_the_real_model(path, smol, tmp_path):
    from huggingface_hub import snapshot_download

    model = tmp_path / "smol"
    shutil.copytree(snapshot_download(smol, allow_patterns=["*.json", "model.safetensors"]), model)
    mn.record(path, "auto")
    assert mn.Session(model).send("Write a long essay about tides.", temp=0.7, max_tokens=32).text
    change_weights(model, four_bits)
    mn.record(path, "verify")
    error = mn.Session(model).send("Write a long essay about tides.", temp=0.7, max_tokens=32).error
    assert "drifts at token" in str(error)


def test_format_1_verifies(smol):
    mn.record(REPOSITORY / "tests/fixtures/recording-v1.jsonl", "verify")
    session = mn.Session(smol, system="Be brief.")
    session.send("What is the capital of France?", temp=0.7, top_k=20, seed=3, max_tokens=12, stop="!")
    reply = session.send("Is it in Europe?", choice=["Yes", "No"])
    assert (reply.value, feed_of(reply).ending.source) == ("Yes", "verified")
    runtime.shut_down()


def test_a_changed_chat_template_fails(path, model):
    run(path, "auto", model)
    write_tokenizer(Path(model), template=TEMPLATE.replace("<|go|>a", "<|go|>b"))
    assert all("chat template or tokenizer has changed" in str(error) for error in run(path, "verify", model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry["tokens"][2].__setitem__(0, 200), "drifts at token 3"),
        (lambda entry: entry["tokens"][2].__setitem__(0, 10**9), "drifts at token 3"),
        (lambda entry: entry["tokens"].pop(), "does not end where it should"),
        (lambda entry: entry["tokens"].append(entry["tokens"][0]), "does not end where it should"),
        (lambda entry: entry.update(text="nicer"), "has been edited"),
    ],
)
def test_an_edited_entry_fails(path, model, change, message):
    run(path, "auto", model)
    edit_entries(path, change)
    assert all(message in str(error) for error in run(path, "verify", model))


def test_it_passes_on_another_date_with_a_template_that_prints_the_date(path, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", template="{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    monkeypatch.setattr(runtime.router, "first_day", date(2030, 1, 2))
    recorded = run(path, "auto", model)
    monkeypatch.setattr(runtime.router, "first_day", date(2031, 5, 6))
    mn.record(None)
    assert run(path, "verify", model) == recorded
    mn.record(None)
    assert mn.Session(model).send("A shared question", **REQUESTS[0]).text != recorded[0]


def test_auto_loads_no_model_for_recorded_requests_and_regenerates_when_local_weights_change(path, model):
    recorded = run(path, "auto", model)
    runtime.shut_down()
    Path(model, "model.safetensors").touch()
    assert run(path, "auto", model) == recorded and runtime.router.started_engine is None
    write_model(Path(model), seed=5)
    regenerated = run(path, "auto", model)
    assert regenerated != recorded and run(path, "verify", model) == regenerated
    assert path.read_text().count('"packed"') == len(REQUESTS)
