import pytest

import mlx_notebook as mn


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("Here:\n```python\nif a:\n    b()\n\nc()\n```\nand\n```\nsecond\n```", "if a:\n    b()\n\nc()"),
        ("1. Run:\n   ```sh\n   ls\n     -l\n   ```", "ls\n  -l"),
        ("````md\n```\ninner\n```\n````", "```\ninner\n```"),
        ("~~~\na\r\nb\r\n~~~", "a\nb"),
        ("<answer>\n```\na\n```\n</answer>", "a"),
        ("```\n```", ""),
        ("Here it is: ```python\na\n```\nUse it so:\n```\nb\n```", "a"),
        ("```py\na = 1```\nDone.", "a = 1"),
        ("```py\na = 1```\n", "a = 1"),
        ("```py\n# see ```\nb\n```", "# see ```\nb"),
        ("```python\ncut short", "cut short"),
        ("Use `a` or ```b```.\n\n    indented", None),
        ("```\nthought\n```|||No code.", None),
    ],
)
def test_code_is_the_answers_first_fenced_block(engine, text, code):
    assert mn.Session("m").send(text).code == code


def test_a_failed_reply_has_no_code_to_give(engine):
    with pytest.raises(mn.ChatError, match="It broke"):
        _ = mn.Session("m").send("```\na\n``` FAIL").code
