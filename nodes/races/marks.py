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
_Loop = ast.While | ast.For | ast.AsyncFor


def marks_of(tree: ast.Module, source: str) -> SourceLines:
    lines = SourceLines(intended=intended_lines(source))
    for scope in ast.walk(tree):
        if isinstance(scope, ast.Lambda):
            lines.returned.update(_lines_of([scope.body]))
        elif isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes = list(_within(scope.body, but_not_inside=_SCOPES))
            results = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
            lines.returned |= _lines_of(_feeding(results, _assignments(nodes)))
            for loop in nodes:
                if isinstance(loop, _LOOPS):
                    lines.tested |= _tested_lines(loop, nodes)
    return lines


def intended_lines(source: str) -> set[int]:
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


def _tested_lines(loop: _Loop, function: list[ast.AST]) -> set[int]:
    inside = list(_within(loop.body, but_not_inside=_SCOPES))
    tests = [loop.test] if isinstance(loop, ast.While) else []
    # Those of the tests that may be waiting for a variable to change.
    waits = list(tests)
    exits: list[ast.stmt] = []
    for node in inside:
        if not isinstance(node, ast.If):
            continue
        for branch in (node.body, node.orelse):
            if _leaves(branch) or _tries_again(branch, loop):
                tests.append(node.test)
                exits += branch
                if not _checks_data(node.test, branch, loop):
                    waits.append(node.test)
    # A variable that the loop does not read again cannot be what it waits for.
    reread = _assignments(inside)
    assigned = {name: values for name, values in _assignments(function).items() if name in reread}
    # One that it also works with, other than on the way out, holds data.
    deciding = set(_within([*_feeding(tests, assigned), *exits], but_not_inside=()))
    work = [node for node in inside if isinstance(node, ast.Name) and node not in deciding]
    for name in _variables_in(work, ast.Load):
        assigned.pop(name, None)
    return _lines_of([*tests, *_feeding(waits, assigned)])


def _checks_data(test: ast.expr, branch: list[ast.stmt], loop: _Loop) -> bool:
    """A `for` is no series of tries if it never waits, if the test is about its item, or if that raises."""
    return not isinstance(loop, ast.While) and (
        not any(isinstance(node, ast.Await) for node in ast.walk(loop))
        or not set(_variables_in([loop.target], ast.Store)).isdisjoint(_variables_in([test], ast.Load))
        or isinstance(branch[-1], ast.Raise)
    )


def _leaves(branch: list[ast.stmt]) -> bool:
    if any(isinstance(node, ast.Return | ast.Raise) for node in _within(branch, but_not_inside=_SCOPES)):
        return True
    # A `break` in the body of a loop inside the branch leaves only that loop.
    return any(
        isinstance(node, ast.Break) or (isinstance(node, _LOOPS) and _leaves(node.orelse))
        for node in _within(branch, but_not_inside=(*_SCOPES, *_LOOPS))
    )


def _tries_again(branch: list[ast.stmt], loop: _Loop) -> bool:
    """A `continue` may skip an item of data. It waits if it follows a pause, or skips the loop's exit."""
    kinds = {type(node) for node in _within(branch, but_not_inside=(*_SCOPES, *_LOOPS))}
    return ast.Continue in kinds and (
        isinstance(loop.body[-1], ast.Break | ast.Return)
        or (isinstance(loop, ast.While) and ast.Await in kinds)
    )


def _assignments(nodes: list[ast.AST]) -> dict[str, list[ast.expr]]:
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in _variables_in(targets, ast.Store):
                assigned.setdefault(name, []).append(node.value)
    return assigned


def _feeding(expressions: list[ast.expr], assigned: dict[str, list[ast.expr]]) -> Iterator[ast.expr]:
    """The expressions, and those that their variables come from."""
    unvisited = dict(assigned)
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        yield expression
        for name in _variables_in([expression], ast.Load):
            pending += unvisited.pop(name, ())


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


def _lines_of(expressions: Iterable[ast.expr]) -> set[int]:
    return {line for each in expressions for line in range(each.lineno, (each.end_lineno or each.lineno) + 1)}
