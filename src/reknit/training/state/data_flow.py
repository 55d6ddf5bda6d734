"""Reads from the script's source which of its variables flow into training.

A comparison sees only the step that it is made in, and needs a worker or a log to compare with. This covers a counter
that matters later, or of which nobody is left to know. It decides no result, and only leads to a check or an error.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from reknit.system import sources

_DEEPEST_CALL = 3
Origins = frozenset[str]


class Flows(NamedTuple):
    """Of the values that variables had when a step began."""

    to_gradient: set[str]
    to_update: set[str]
    written: set[str]
    """The variables that the step assigns to, or whose methods it calls for their effect."""


def flows_in(loops: Iterable[tuple[CodeType, int]], variables: Mapping[str, Any]) -> Flows:
    """For the `for` statements at these lines."""
    flows = Flows(set(), set(), set())
    for loop in (each for code, line in loops for each in _find(code, ast.For, line)):
        flows.written.update(_names(loop.target))
        _Walk(flows, variables, {}).block(loop.body, frozenset())
    return flows


def counts_toward_result(owner: type, attribute: str) -> bool:
    """Whether a method of this class does `self.attribute += ...`, and returns something that depends on it."""
    name = f"self.{attribute}"
    methods = (each for kind in owner.__mro__ for each in vars(kind).values() if _is_own_function(each))
    for method in (node for each in methods for node in _definition(each)):
        if any(isinstance(each, ast.AugAssign) and _name_of(each.target) == name for each in ast.walk(method)):
            walk = _Walk(Flows(set(), set(), set()), {}, {})
            walk.block(method.body, frozenset())
            if name in walk.returned:
                return True
    return False


class _Walk:
    """Goes through one function's statements in order, and knows for each variable what its value came from."""

    def __init__(self, flows: Flows, variables: Mapping[str, Any], origins: dict[str, Origins], depth: int = 0) -> None:
        self.returned: Origins = frozenset()
        self._flows = flows
        self._variables = variables
        self._origins = origins
        self._depth = depth

    def block(self, statements: list[ast.stmt], conditions: Origins) -> None:
        for each in statements:
            if isinstance(each, ast.If | ast.While):
                self._branches([each.body, each.orelse], conditions | self._read(each.test, conditions))
            elif isinstance(each, ast.For):
                self._write(each.target, self._read(each.iter, conditions))
                self._branches([each.body, each.orelse], conditions)
            elif isinstance(each, ast.With | ast.Try):
                self.block(each.body, conditions)
            elif isinstance(each, ast.Assign | ast.AnnAssign) and each.value:
                targets = each.targets if isinstance(each, ast.Assign) else [each.target]
                pairs = [pair for target in targets for pair in _pairs(target, each.value)]
                for target, origins in [(target, self._read(value, conditions)) for target, value in pairs]:
                    self._write(target, conditions | origins)
            elif isinstance(each, ast.AugAssign):
                self._write(each.target, conditions | self._read_all([each.target, each.value], conditions))
            elif isinstance(each, ast.Return) and each.value:
                self.returned |= conditions | self._read(each.value, conditions)
            elif isinstance(each, ast.Expr):
                self._read(each.value, conditions)
                if isinstance(each.value, ast.Call) and isinstance(each.value.func, ast.Attribute):
                    self._add_to(each.value.func.value, self._read_all(_arguments(each.value), conditions))

    def _branches(self, branches: list[list[ast.stmt]], conditions: Origins) -> None:
        before = self._origins
        after: list[dict[str, Origins]] = []
        for branch in branches:
            self._origins = dict(before)
            self.block(branch, conditions)
            after.append(self._origins)
        names = {name for each in after for name in each}
        self._origins = {name: frozenset().union(*(each.get(name, {name}) for each in after)) for name in names}

    def _read(self, node: ast.AST, conditions: Origins) -> Origins:
        if name := _name_of(node):
            return self._origins.get(name, frozenset([name]))
        origins = self._read_all(ast.iter_child_nodes(node), conditions)
        return origins | self._call(node, conditions) if isinstance(node, ast.Call) else origins

    def _read_all(self, nodes: Iterable[ast.AST], conditions: Origins) -> Origins:
        return frozenset().union(*(self._read(each, conditions) for each in nodes))

    def _call(self, call: ast.Call, conditions: Origins) -> Origins:
        """Returns what the result depends on, other than its arguments."""
        name = call.func.attr if isinstance(call.func, ast.Attribute) else _name_of(call.func) or ""
        if name in ("backward", "register_hook"):
            self._flows.to_gradient.update(conditions | self._read_all(_arguments(call), conditions))
        elif name in ("step", "requires_grad_") or name.startswith("clip_grad_"):
            self._flows.to_update.update(conditions | self._read_all(_arguments(call), conditions))
        function = self._variables.get(name) if isinstance(call.func, ast.Name) else None
        for found in _definition(function) if _is_own_function(function) and self._depth < _DEEPEST_CALL else ():
            given = dict(zip((each.arg for each in found.args.args), call.args, strict=False))
            given |= {each.arg: each.value for each in call.keywords if each.arg}
            origins = {name: self._read(value, conditions) for name, value in given.items()}
            inner = _Walk(self._flows._replace(written=set()), self._variables, origins, self._depth + 1)
            inner.block(found.body, conditions)
            return inner.returned
        return frozenset()

    def _write(self, target: ast.expr, origins: Origins) -> None:
        if name := _name_of(target):
            self._origins[name] = origins
            self._flows.written.add(name)
        elif isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._write(each, origins)
        else:
            if ast.unparse(target).endswith(("['lr']", "['momentum']", "['weight_decay']", ".requires_grad")):
                self._flows.to_update.update(origins)
            self._add_to(target, origins)

    def _add_to(self, holder: ast.expr, origins: Origins) -> None:
        while not _name_of(holder) and isinstance(holder, ast.Attribute | ast.Subscript):
            holder = holder.value
        if _name_of(holder):
            self._write(holder, self._read(holder, frozenset()) | origins)


def _name_of(node: ast.AST) -> str | None:
    """An attribute of `self` counts as a variable."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _names(node: ast.AST) -> Iterator[str]:
    return filter(None, map(_name_of, ast.walk(node)))


def _pairs(target: ast.expr, value: ast.expr) -> Iterable[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return zip(target.elts, value.elts, strict=True)
    return [(target, value)]


def _arguments(call: ast.Call) -> list[ast.AST]:
    return [*call.args, *call.keywords]


def _is_own_function(value: Any) -> bool:
    inner = inspect.unwrap(value) if type(value) is FunctionType else None
    return type(inner) is FunctionType and sources.is_own_module(inner.__globals__)


def _definition(function: Any) -> list[ast.FunctionDef]:
    code = inspect.unwrap(function).__code__
    return _find(code, ast.FunctionDef, code.co_firstlineno)


@functools.lru_cache(maxsize=256)
def _find(code: CodeType, kind: Any, line: int) -> list[Any]:
    """The outermost statement of that kind whose head is at that line. There is none if the source is gone."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            heads: list[Any] = [node, *getattr(node, "decorator_list", ())] if isinstance(node, kind) else []
            if heads and min(each.lineno for each in heads) <= line <= heads[0].body[0].lineno:
                return heads[:1]
    return []
