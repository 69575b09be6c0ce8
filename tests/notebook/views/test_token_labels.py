from mlx_notebook.notebook.views.token_labels import to_texts


def test_a_character_is_shown_once_after_its_last_byte():
    labels = ["a", r" \xe4", r"\xbd", r"\xa0b\xe5", r"\xa5\xbd", r"\x41"]
    assert to_texts(labels) == ["a", " ‹e4›", "‹bd›", "‹a0›你b‹e5›", "‹a5 bd›好", r"\x41"]
