"""What the text of a file says about its lines: which are intended races, and which read flags."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Iterator

from fabriclab.nodes.races.sites import SourceLines

_INTENDED = re.compile(r"#\s*race\s*:\s*intended", re.IGNORECASE)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LOOPS = (ast.While, ast.For, ast.AsyncFor)


def marks_of(tree: ast.Module, source: str) -> SourceLines:
    lines = SourceLines(intended=_intended_lines(source))
    for scope in ast.walk(tree):
        if isinstance(scope, ast.Lambda):
            lines.returned.update(_lines_of(scope.body))
        elif isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes = list(_within(scope.body, but_not_inside=_SCOPES))
            results = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
            lines.returned |= _lines_that_feed(results, nodes)
            for loop in nodes:
                if isinstance(loop, _LOOPS):
                    lines.tested |= _tested_lines(loop, nodes)
    return lines


def _intended_lines(source: str) -> set[int]:
    """All lines of each statement, or heading of a block, that has the comment."""
    if not _INTENDED.search(source):
        return set()
    lines: set[int] = set()
    first = None
    is_marked = False
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        if token.type == tokenize.COMMENT:
            is_marked = is_marked or (first is not None and bool(_INTENDED.search(token.string)))
        elif token.type == tokenize.NEWLINE:
            if is_marked and first:
                lines.update(range(first, token.end[0] + 1))
            first = None
            is_marked = False
        elif token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
            first = first or token.start[0]
    return lines


def _tested_lines(loop: ast.While | ast.For | ast.AsyncFor, function: list[ast.AST]) -> set[int]:
    inside = list(_within(loop.body, but_not_inside=_SCOPES))
    exits: tuple[type, ...] = (ast.Break, ast.Return)
    tests = []
    if isinstance(loop, ast.While):
        tests.append(loop.test)
        # `if not ready: continue` leaves by what follows it.
        exits += (ast.Continue,)
    for node in inside:
        if isinstance(node, ast.If) and _leaves(node, exits):
            tests.append(node.test)
    # A `for` that never waits goes through data. It cannot be waiting for a variable to change.
    if isinstance(loop, ast.While) or any(isinstance(node, ast.Await) for node in inside):
        return _lines_that_feed(tests, function)
    return {line for test in tests for line in _lines_of(test)}


def _leaves(branch: ast.If, exits: tuple[type, ...]) -> bool:
    """A `break` in a loop inside the branch leaves only that loop."""
    body = [*branch.body, *branch.orelse]
    return any(isinstance(node, exits) for node in _within(body, but_not_inside=(*_SCOPES, *_LOOPS)))


def _lines_that_feed(expressions: list[ast.expr], function: list[ast.AST]) -> set[int]:
    """The lines of the expressions, and those of the assignments that their variables come from."""
    assigned: dict[str, list[ast.expr]] = {}
    for node in function:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in _variables_in(targets, ast.Store):
                assigned.setdefault(name, []).append(node.value)
    lines: set[int] = set()
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        lines.update(_lines_of(expression))
        for name in _variables_in([expression], ast.Load):
            pending += assigned.pop(name, ())
    return lines


def _variables_in(expressions: Iterable[ast.expr], use: type) -> Iterator[str]:
    """An attribute goes by its own name alone."""
    for expression in expressions:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, use):
                yield node.id if isinstance(node, ast.Name) else f".{node.attr}"


def _within(nodes: Iterable[ast.AST], but_not_inside: tuple[type, ...]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, but_not_inside):
            pending += ast.iter_child_nodes(node)


def _lines_of(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
