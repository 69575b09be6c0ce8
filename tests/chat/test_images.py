"""Images as people have them, in messages, files, sweeps and recordings."""

import base64
import io
import json
import re
import sys

import datasets
import IPython.display
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from PIL import Image

import mlx_notebook as mn

RED, BLUE = Image.new("RGB", (6, 4), "red"), Image.new("RGB", (6, 4), "blue")


def encoded(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def seen(engine, picture):
    """The pixels that the model is sent."""
    assert mn.Session().send("What?", images=picture).text
    (image,) = engine.calls[-1].request.messages[0].images
    return np.asarray(image.to_pillow())


def test_each_kind_of_picture_gives_the_same_pixels(engine, tmp_path):
    path = tmp_path / "réd.png"
    path.write_bytes(encoded(RED))
    kinds = [
        RED,
        [RED],
        path,
        str(path),
        IPython.display.Image(filename=path),
        IPython.display.Image(encoded(RED, "BMP"), format="png"),
    ]
    assert all((seen(engine, kind) == np.asarray(RED)).all() for kind in kinds)
    assert len({call.request.messages for call in engine.calls}) == 1


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_files_content_is_an_image_in_each_form_that_a_table_has_it(engine, tmp_path, format):
    (path := tmp_path / f"red.{format}").write_bytes(data := encoded(RED, format))
    url = f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"
    forms = [
        data,
        bytearray(data),
        io.BytesIO(data),
        {"bytes": data, "path": None},
        {"bytes": None, "path": str(path)},
        url,
    ]
    for template, options in (("{{ photo }}?", {}), ("?", {"images": "{{ photo }}"})):
        assert mn.Session().sweep(template, {"photo": forms}, **options).to_pandas().error.isna().all()
    assert mn.Session().sweep("{% include path %}?", {"path": [path]})[0].text
    assert {call.request.messages[0].shown for call in engine.calls} == {"[image, 6 × 4]?"}


def test_a_dataset_that_went_through_parquet_still_sends_its_images(engine, tmp_path):
    dataset = datasets.Dataset.from_dict({"photo": [RED, BLUE]})
    dataset.to_parquet(tmp_path / "photos.parquet")
    tables = [dataset, *(read(tmp_path / "photos.parquet") for read in (pd.read_parquet, pl.read_parquet))]
    for table in tables:
        assert mn.Session().sweep("{{ photo }}", table).to_pandas().error.isna().all()
        whole = mn.Session().sweep("{{ get()['photo'] }}?", {"get": [lambda table=table: table]})
        assert whole[0].text and len(engine.calls[-1].request.messages[0].images) == 2
    assert len({call.request.messages for call in engine.calls}) == 3
    with pytest.raises(mn.ChatError, match="has images among its cells"):
        mn.Session().sweep("{{ get() }}", {"get": [lambda: tables[1]]})


def test_a_figure_or_its_axes_is_drawn_as_it_is_now(engine):
    axes = Figure(figsize=(2, 2)).subplots()
    axes.set_title("Sales")
    empty = seen(engine, axes.figure)
    axes.set_facecolor("red")
    assert [tuple(each[len(each) // 2, len(each) // 2]) for each in (empty, seen(engine, axes))] == [
        (255, 255, 255),
        (255, 0, 0),
    ]


def test_a_photograph_is_turned_upright_and_loses_its_metadata(engine, tmp_path):
    sideways, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    sideways.paste("red", (0, 0, 32, 32))
    exif[0x0112], exif[0x010F] = 6, "Camera maker"
    (tmp_path / "a.jpg").write_bytes(encoded(sideways, "JPEG", exif=exif))
    for given in (tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")):
        pixels = seen(engine, given)
        assert pixels.shape == (64, 32, 3) and pixels[5, 16].argmax() == 0 and pixels[60, 16].argmax() == 2
    assert b"Camera" not in engine.calls[0].request.messages[0].images[0].png


@pytest.mark.parametrize(
    ("picture", "format", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("I;16", (4, 4), 32896), "PNG", {}, (128, 128, 128)),
        (Image.new("I;16B", (4, 4), 16448), "TIFF", {}, (64, 64, 64)),
        (Image.new("F", (4, 4), 0.5), "TIFF", {}, (128, 128, 128)),
        (Image.new("F", (4, 4), 1.01), "TIFF", {}, (255, 255, 255)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_mode_looks_as_it_does_in_a_viewer(engine, picture, format, options, colour):
    pixels = seen(engine, Image.open(io.BytesIO(encoded(picture, format, **options))))
    np.testing.assert_allclose(pixels[1, 1], colour, atol=2)


def test_fifty_megapixels_are_scaled_down_and_the_original_is_left_alone(engine):
    large = Image.new("RGB", (8660, 5774), "red")
    assert seen(engine, large).shape == (1365, 2048, 3) and large.size == (8660, 5774)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("http://127.0.0.1:9/a.png", "is not fetched"),
        (IPython.display.Image(url="http://127.0.0.1:9/a.png"), "is not fetched"),
        ("missing.png", "Cannot read the image 'missing.png'"),
        (__file__, "is not an image in a known format"),
        (IPython.display.Image(encoded(Image.effect_noise((64, 64), 9))[:200]), "cannot be read"),
        (np.zeros((4, 4)), "PIL.Image.fromarray"),
        ([None], "A missing value is not an image"),
        (Image.new("1", (13000, 12000)), "limit of 150 megapixels"),
        (Image.new("F", (2, 2), -3), "values from -3"),
        (Image.new("F", (2, 2), 3), "not clear which is white"),
        (Image.new("I", (2, 2), 200), "not clear which is white"),
        ([RED] * 65, "at most 64 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused(engine, given, words):
    with pytest.raises(mn.ChatError, match=words):
        mn.Session().send("What?", images=given)


def test_without_pillow_the_error_names_the_extra(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(mn.ChatError, match=r"\[vision\]"):
        mn.Session().send("What?", images=IPython.display.Image(b"\x89PNG\r\n\x1a\n"))


def test_a_session_holds_its_images_in_openais_shape(engine, tmp_path):
    session = mn.Session()
    session.send("Which?", images=[RED, BLUE])
    session.save(tmp_path / "a.json")
    assert [part["type"] for part in session.messages[0]["content"]] == ["image_url", "image_url", "text"]
    for again in (mn.Session.load(tmp_path / "a.json").messages, session.messages):
        assert mn.complete(again[:1]).text and engine.calls[-1].request.messages == engine.calls[0].request.messages
    assert mn.complete([{"role": "user", "content": "Which?"}], images=[RED, BLUE]).text
    assert engine.calls[-1].request.messages == engine.calls[0].request.messages


@pytest.mark.parametrize("template", ["A {{ photo }} B", {"one": "A {{ photo }} B"}, "A {{ [photo] }} B"])
def test_a_column_of_images_is_swept_with_each_at_its_place(engine, tmp_path, template):
    runs = mn.Session().sweep(template, pd.DataFrame({"photo": [RED, BLUE]}))
    assert list(runs.to_pandas(details=True).iloc[:, -7]) == ["A [image, 6 × 4] B"] * 2
    assert len({call.request.messages for call in engine.calls}) == 2
    runs.save(tmp_path / "runs.json")
    loaded = mn.Sweep.load(tmp_path / "runs.json")
    assert loaded.to_pandas()["photo"][1].tobytes() == BLUE.tobytes() and loaded.then("More")[1].text
    assert engine.calls[-1].request.messages[0].images


def test_a_column_or_an_array_of_pictures_is_sent_as_images_and_a_table_of_them_is_refused(engine):
    def sent(value):
        assert mn.Session().sweep("{{ get() }}Q", {"get": [lambda: value]})[0].text
        return engine.calls[-1].request.messages[0].shown

    assert sent(pd.Series([RED, RED])) == "[image, 6 × 4]" * 2 + "Q"
    (axes := Figure(figsize=(2, 1)).subplots(1, 2))[0].plot([1, 2])
    assert re.fullmatch(r"\[image, \d+ × \d+\]Q", sent(axes))
    for table in (pd.DataFrame({"photo": [RED]}), pd.Series([RED, None])):
        with pytest.raises(mn.ChatError, match="has images among its cells"):
            sent(table)


def test_a_row_that_is_asked_without_its_image_is_warned_of(engine):
    with pytest.warns(UserWarning, match="In 1 row, photo is empty"):
        mn.Session().sweep("{{ photo }}Q", pd.DataFrame({"photo": [RED, None]}))


def test_an_image_that_was_closed_unread_says_so(engine, tmp_path):
    RED.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as closed:
        pass
    with pytest.raises(mn.ChatError, match="closed before it was read"):
        seen(engine, closed)


def test_sweeps_are_paired_by_pixels_and_a_row_with_no_image_fails_alone(engine):
    def sweep(*photos):
        return mn.Session().sweep("Q", {"photo": photos}, images="{{ photo }}", expect=lambda reply, row: True)

    assert sweep(BLUE.copy(), RED.copy()).compare(sweep(RED, BLUE)).broken == 0
    assert [str(reply.error or "")[:15] for reply in sweep(RED, None)] == ["", "A missing value"]


@pytest.mark.parametrize(
    ("template", "options", "words"),
    [
        ("{{ photo | upper }}", {}, "treats an image as text"),
        ("Q", {"system": "{{ photo }}"}, "only in a user's message"),
    ],
)
def test_an_image_is_never_sent_as_text(engine, template, options, words):
    with pytest.raises(mn.ChatError, match=words):
        mn.Session().sweep(template, {"photo": [RED]}, **options)


def test_a_recording_holds_only_a_hash_and_tells_images_of_one_size_apart(engine, tmp_path):
    def ask(picture):
        return mn.Session("m").send("What?", images=[picture])

    noise = Image.effect_noise((200, 200), 50)
    mn.record(tmp_path / "r.jsonl", "auto")
    assert ask(noise).text and ask(RED).text
    mn.record(tmp_path / "r.jsonl", "replay")
    assert ask(IPython.display.Image(encoded(RED, compress_level=0))).text == "What?" and len(engine.calls) == 2
    assert "An image has other pixels" in str(ask(BLUE).error)
    text = (tmp_path / "r.jsonl").read_text()
    assert len(text) < 2000 and json.loads(text.splitlines()[-1])["messages"][0]["images"][0].keys() == {
        "at",
        "size",
        "sha256",
    }


def test_a_blank_figure_is_refused_with_the_remedy(engine):
    from matplotlib.figure import Figure

    axes = (figure := Figure()).subplots()
    for blank in (Figure(), figure):
        with pytest.raises(mn.ChatError, match=r"blank.*figure = plt.gcf\(\)"):
            mn.Session().send("What?", images=[blank])
    axes.inset_axes([0, 0, 1, 1]).bar([1], [2])
    assert mn.Session().send("What?", images=[figure]).text
