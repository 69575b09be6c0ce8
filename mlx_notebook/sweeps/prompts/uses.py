"""Which parts of each variable a template reads, from its syntax tree."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from jinja2 import nodes

from mlx_notebook.chat.templating.render import is_template, names_in, parse

EVERY_ITEM = ...  # the step from a list to each of its items
Path = tuple[Any, ...]  # `order.lines[0]` is ("order", "lines", 0)
# Of a value that stands alone in {{ }} only the text matters, and of one that is tested or counted, only the size.
Need = Literal["text", "size", "all"]


class Use(NamedTuple):
    path: Path
    need: Need


def uses_in(texts: Iterable[str], options: Iterable[str]) -> list[Use]:
    """An option needs more than a value's text, since a list there gives several values."""
    found: list[Use] = []
    for sources, printed in ((texts, "text"), (options, "all")):
        for source in filter(is_template, sources):
            names = names_in(source)
            found += _Reader(printed, {name: (name,) for name in names}).uses(parse(source), "all")
    return found


class _Reader(NamedTuple):
    printed: Any  # the `Need` of what is printed
    paths: dict[str, Path]  # what each name stands for, be it a variable, a loop's item or an alias

    def uses(self, node: nodes.Node, need: Need) -> Iterator[Use]:
        match node:
            case nodes.Expr() if path := self._path(node):
                yield Use(path, need)
            case nodes.Call(node=nodes.Getattr(attr="get") as get, args=[key, *default]) if self._step(get.node, key):
                yield Use(self._step(get.node, key), "all")
                yield from self._each(default, "all")
            case nodes.For(target=nodes.Name(name=name), iter=items) if path := self._path(items):
                yield Use(item := (*path, EVERY_ITEM), "size")
                within = self._replace(paths=self.paths | {name: item})
                yield from within._each([*node.body, *node.else_, *filter(None, [node.test])], "all")
            case nodes.Assign(target=nodes.Name(name=name)) if name not in self.paths and self._path(node.node):
                path = self.paths[name] = self._path(node.node)
                yield Use(path, "size")
            case nodes.Filter(
                name="map",
                node=nodes.Expr() as items,
                args=[],
                kwargs=[nodes.Keyword(key="attribute", value=nodes.Const(value=str(name)))],
            ) if path := self._path(items):
                yield Use((*path, EVERY_ITEM, *name.split(".")), "all")
            case nodes.Filter(name="length" | "count") | nodes.Not():
                yield from self._each(node.iter_child_nodes(), "size")
            case nodes.If(test=test) | nodes.CondExpr(test=test):
                yield from self.uses(test, "size")
                yield from self._each(node.iter_child_nodes(exclude=["test"]), "all")
            case _:
                need = self.printed if isinstance(node, nodes.Output) else "all"
                yield from self._each(node.iter_child_nodes(), need)

    def _each(self, children: Iterable[nodes.Node], need: Need) -> Iterator[Use]:
        for child in children:
            yield from self.uses(child, need)

    def _path(self, node: nodes.Node) -> Path:
        match node:
            case nodes.Name(ctx="load"):
                return self.paths.get(node.name, ())
            case nodes.Getattr() if path := self._path(node.node):
                return *path, node.attr
            case nodes.Getitem():
                return self._step(node.node, node.arg)
        return ()

    def _step(self, value: nodes.Node, key: nodes.Expr) -> Path:
        with suppress(nodes.Impossible):
            if (path := self._path(value)) and type(constant := key.as_const()) in (str, int):
                return *path, constant
        return ()
