"""Images in the engine, on a tiny random Idefics3, against mlx-vlm's own pass over its own processor's output."""

import importlib.util
import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from PIL import Image
from support.by_hand import ByHand, files_of, prepared
from support.tiny import LLAMA, VOCABULARY, write_tokenizer

import mlx_notebook as mn
from mlx_notebook.chat.messages import make_message
from mlx_notebook.chat.values.pictures import read_picture
from mlx_notebook.engine.runners.mlx_lm.vision import ImageReader
from mlx_notebook.protocol.messages import Message, Text

pytestmark = pytest.mark.slow  # mlx-vlm takes seconds to import.
TEMPLATE = (
    "{% for m in messages %}<|go|>{{ m.role[0] }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|done|>{% endfor %}<|go|>a\n\n"
)
ONE, OTHER = (
    read_picture(Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 60, 3), "u1"))) for seed in (1, 2)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from mlx_vlm.models import idefics3
    from mlx_vlm.utils import update_module_configs

    folder = tmp_path_factory.mktemp("seeing")
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = write_tokenizer(folder, TEMPLATE, special)
    vision = {"model_type": "idefics3", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "text_config": LLAMA | {"vocab_size": VOCABULARY},
        "vision_config": vision | {"num_hidden_layers": 1, "image_size": 48, "patch_size": 4},
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
    }
    sizes = {"max_image_size": {"longest_edge": 48}, "size": {"longest_edge": 96}}
    files = {"config": config, "processor_config": {"image_seq_len": 36}}
    files["preprocessor_config"] = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    mx.random.seed(0)
    settings = update_module_configs(idefics3.ModelConfig.from_dict(config), idefics3, config, ["text", "vision"])
    weights = dict(tree_flatten(idefics3.Model(settings).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return str(folder)


@pytest.fixture
def encoded(monkeypatch):
    """A list that gains each image that the vision encoder reads."""
    images, encode = [], ImageReader._encode
    monkeypatch.setattr(
        ImageReader, "_encode", lambda self, placed: images.append(placed.image) or encode(self, placed)
    )
    return images


def user(*parts):
    return Message("user", tuple(Text(part) if isinstance(part, str) else part for part in parts))


def assert_matches_mlx_vlm(folder, messages, feed, split=False):
    from mlx_vlm.models.idefics3.processing_idefics3 import Idefics3Processor
    from mlx_vlm.utils import load_model

    processor = Idefics3Processor.from_pretrained(folder)
    processor.image_processor.do_image_splitting = split
    spelt = ("".join(getattr(part, "text", "<image>") for part in message.parts) for message in messages)
    text = "".join(f"<|go|>{each.role[0]}\n{words}<|done|>" for each, words in zip(messages, spelt, strict=True))
    inputs = processor([image.to_pillow() for each in messages for image in each.images] or None, f"{text}<|go|>a\n")
    assert feed.finished and inputs["input_ids"][0].tolist() == list(feed.prompt_ids), feed.ending
    reply = [token.id for token in feed.tokens]
    logits = load_model(files_of(folder).folder)(
        mx.array([[*feed.prompt_ids, *reply[:-1]]]), inputs.get("pixel_values")
    ).logits[0]
    table = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[-len(reply) :]
    np.testing.assert_allclose([token.logprob for token in feed.tokens], table[np.arange(len(reply)), reply], atol=1e-3)


@pytest.mark.parametrize("split", [False, True])
def test_images_of_one_size_and_text_run_in_one_batch_and_each_gets_its_own_reply(folder, passes, split):
    conversations = [[user("Look: " * 6, image, " What?")] for image in (ONE, OTHER)]
    conversations += [[user(ONE, "and", OTHER)], [user(OTHER, "and", ONE)], [user("No image.")]]
    engine, options = ByHand(), {"max_tokens": 8, "regex": "[a-z]{9}", "template_arg": {"do_image_splitting": split}}
    feeds = [engine.send(folder, messages, **options) for messages in conversations]
    engine.run()
    assert max(rows for rows, _ in passes) == 5
    for messages, feed in zip(conversations, feeds, strict=True):
        assert_matches_mlx_vlm(folder, messages, feed, split)
    assert abs(feeds[0].tokens[0].logprob - feeds[1].tokens[0].logprob) > 2e-3


def test_a_follow_up_reuses_the_image_and_another_image_reuses_only_the_text_before_it(folder, encoded):
    engine, question, options = ByHand(), user("Look at this: ", ONE, " What?"), {"max_tokens": 3, "regex": "[a-z]{9}"}
    first = engine.ask(folder, [question], **options)
    messages = [question, make_message("assistant", "A cat."), user("Why?")]
    follow_up = engine.ask(folder, messages, **options)
    assert follow_up.cached_tokens >= len(first.prompt_ids) and encoded == [ONE]
    assert_matches_mlx_vlm(folder, messages, follow_up)
    other = engine.ask(folder, [user("Look at this: ", OTHER, " What?")], **options)
    assert other.prompt_ids == first.prompt_ids and encoded == [ONE, OTHER]
    assert other.cached_tokens == list(first.prompt_ids).index(files_of(folder).sight.token_id)


def test_the_disk_cache_tells_images_apart(folder, encoded, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_NOTEBOOK_DISK_CACHE", str(tmp_path))
    reused = []
    for image in (ONE, ONE, OTHER):
        engine = ByHand()
        reused.append(engine.ask(folder, [user(image, "word " * 80)], max_tokens=1).cached_tokens)
        engine.scheduler.disk.close()
    assert reused == [0, 384, 0] and encoded == [ONE, OTHER]


def test_drop_oldest_counts_images_and_so_drops_in_large_steps(folder):
    options = {"overflow": "drop-oldest", "max_tokens": 1, "template_arg": {"do_image_splitting": True}}
    turn = [user(ONE), make_message("assistant", "A")]
    dropped = [prepared(folder, [*turn * count, user("Q")], **options).dropped_messages for count in range(17, 25)]
    assert min(dropped) > 0 and len(set(dropped)) <= 3


def test_text_that_spells_the_image_token_is_no_image(folder):
    (placed,) = (request := prepared(folder, [user("<image>", ONE, "<image>")])).images
    assert len(placed.positions) == request.prompt.count(files_of(folder).sight.token_id) == 36


def test_a_model_that_cannot_see_says_so(tiny):
    with pytest.raises(mn.ChatError, match="cannot see images.*SmolVLM"):
        _ = mn.Session(tiny).send("What?", images=[ONE]).text


def test_without_mlx_vlm_the_error_names_the_extra(folder, tiny, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "mlx_vlm" else find_spec(name, *rest)
    )
    for model in (folder, tiny):
        assert "[vision]" in str(mn.Session(model).send("What?", images=[ONE]).error)
