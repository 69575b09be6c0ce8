"""Python expressions that may `await`, and in which a coroutine that was not awaited cannot pass for true."""

import ast
import builtins
import functools
import inspect
from collections import ChainMap
from types import CodeType
from typing import Any

from mlx_notebook.chat.templating.expressions import compile_expression, evaluate_code
from mlx_notebook.protocol.errors import ChatError


@functools.lru_cache(maxsize=256)
def compile_awaiting(source: str, flag: str) -> CodeType:
    """Raises ChatError unless the source is an expression."""
    compile_expression(source, flag, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    tree = _CallGuard().visit(ast.parse(source.strip(), mode="eval"))
    code: CodeType = compile(ast.fix_missing_locations(tree), flag, "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return code


def evaluate_awaiting(code: CodeType, variables: ChainMap[str, Any], flag: str) -> Any:
    """The value of code from `compile_awaiting`, or a coroutine for it if the code awaits."""
    return evaluate_code(code, variables.new_child({_refuse_coroutine.__name__: _refuse_coroutine}), flag)


def _refuse_coroutine(result: Any, call: str) -> Any:
    if inspect.iscoroutine(result):
        result.close()  # Otherwise Python adds its own warning that it was never awaited.
        raise ChatError(f"{call} gives a coroutine, which is always true. Write `await {call}`.")
    return result


class _CallGuard(ast.NodeTransformer):
    """Passes each call's result through `_refuse_coroutine`, except where something may yet await it."""

    def visit_Await(self, node: ast.Await) -> ast.AST:
        return node

    def visit_Expression(self, node: ast.Expression | ast.Lambda) -> ast.AST:
        # The grader awaits the value of the whole expression, and that of a lambda which is the check.
        node.body = self._guard_arguments(node.body) if isinstance(node.body, ast.Call) else self.visit(node.body)
        return node

    visit_Lambda = visit_Expression

    def visit_Call(self, node: ast.Call) -> ast.AST:
        text = ast.Constant(ast.unparse(node))
        return ast.Call(ast.Name(_refuse_coroutine.__name__, ast.Load()), [self._guard_arguments(node), text], [])

    def _guard_arguments(self, call: ast.Call) -> ast.Call:
        """A builtin such as `all` never awaits its arguments. Any other function may, as `asyncio.run` does."""
        if isinstance(call.func, ast.Name) and hasattr(builtins, call.func.id):
            self.generic_visit(call)
        return call
