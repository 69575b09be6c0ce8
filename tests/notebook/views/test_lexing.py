import pytest
from pygments.lexers import PythonLexer
from pygments.token import Token

from mlx_notebook.notebook.views.lexing import WINDOW, lex


@pytest.mark.parametrize("language", ["python", "console", "pycon", "json", "robotframework", "raw", "unknown", ""])
@pytest.mark.parametrize("code", ["$ ls\n>>> 1\nlast line", "\n\n\ta\r\n\n", "x" * (WINDOW + 1)], ids=len)
def test_no_character_is_lost(language, code):
    assert "".join(text for _, text in lex(code, language)) == code


def test_long_code_is_lexed_in_windows_that_do_not_cut_its_strings(monkeypatch):
    sizes, original = [], PythonLexer.get_tokens_unprocessed
    monkeypatch.setattr(
        PythonLexer, "get_tokens_unprocessed", lambda self, text: sizes.append(len(text)) or original(self, text)
    )
    code = ('x = """\n' + "if in string\n" * 20 + '"""\npass\n') * 60
    keywords = [text for kind, text in lex(code, "python") if kind in Token.Keyword]
    assert keywords == ["pass"] * 60
    assert max(sizes) <= WINDOW + 1 and sum(sizes) < 1.2 * len(code)
