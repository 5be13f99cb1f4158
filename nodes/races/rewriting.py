"""Rewrites the user's code as it is loaded, so that it reports what it does to arrays.

A window is the user's own numpy array, which cannot be watched. So the syntax tree is changed instead: each
operand, container, iterable and function is passed through one of `hooks.py`, in the place where it stood.
`a[i] + f(x)` becomes `read(indexed(a)[i]) + read(called(f)(x))`. Nothing is evaluated twice or in another
order, and no name is added: the hooks are a constant of the code.
"""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from fabriclab.nodes.races import hooks
from fabriclab.nodes.races.checker import RankChecker
from fabriclab.nodes.races.marks import marks_of
from fabriclab.nodes.races.sites import SourceLines

# It is compiled in place of the hooks, since a syntax tree can only hold literals.
_HOOKS = "\0fabriclab's hooks"
# Only these can give a view. An operator makes a new array, and a literal none.
_MAY_BE_A_VIEW = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Call,
    ast.Await,
    ast.IfExp,
    ast.BoolOp,
    ast.NamedExpr,
)
# Python may keep these as text, or allows only literals in them.
_LEFT_ALONE = ("annotation", "returns", "type_params", "pattern")
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitOr: "or_", ast.BitXor: "xor", ast.BitAnd: "and_",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip


def _hook(name: str, *arguments: ast.expr, at: ast.expr | ast.stmt) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(arguments), [])
    for node in (call, call.func, *ast.iter_child_nodes(call.func)):
        ast.copy_location(node, at)
    # Python gives a method call the last line of its attribute.
    call.func.end_lineno = at.lineno
    call.func.end_col_offset = at.col_offset + len(name)
    return call


def _through(name: str, node: ast.expr) -> ast.expr:
    return _hook(name, node, at=node) if isinstance(node, _MAY_BE_A_VIEW) else node


def _tested(node: ast.expr) -> ast.expr:
    """The parts of a condition are tested one by one, and only once."""
    if isinstance(node, ast.BoolOp):
        node.values[-1] = _tested(node.values[-1])
        return node
    if isinstance(node, ast.IfExp):
        node.body = _tested(node.body)
        node.orelse = _tested(node.orelse)
        return node
    return _through("read", node)


def _suspends(node: ast.expr) -> bool:
    return any(
        isinstance(each, ast.Await | ast.Yield | ast.YieldFrom) or getattr(each, "is_async", False)
        for each in ast.walk(node)
    )


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_in_coroutine = False

    def visit(self, node: Any) -> Any:
        """Rewrites the children first, and then the node by the method `_<its class>`, if there is one."""
        if type(node).__name__ == "TypeAlias":
            return node
        was_in_coroutine = self._is_in_coroutine
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self._is_in_coroutine = isinstance(node, ast.AsyncFunctionDef)
        for name, child in ast.iter_fields(node):
            if name in _LEFT_ALONE:
                continue
            if isinstance(child, ast.AST):
                setattr(node, name, self.visit(child))
            elif isinstance(child, list):
                child[:] = [self.visit(each) if isinstance(each, ast.AST) else each for each in child]
        self._is_in_coroutine = was_in_coroutine
        rewrite = getattr(self, f"_{type(node).__name__.lower()}", None)
        return (rewrite and rewrite(node)) or node

    def _subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Del):
            node.value = _hook("indexed", node.value, at=node.value)

    def _call(self, node: ast.Call) -> None:
        function = node.func
        if isinstance(function, ast.Attribute) and function.end_lineno not in (None, node.lineno):
            # The call would lose the line that Python gives a method call.
            node.lineno = function.end_lineno or node.lineno
            node.col_offset = max(0, (function.end_col_offset or 0) - len(function.attr))
        node.func = _hook("called", function, at=function)

    def _binop(self, node: ast.BinOp) -> ast.expr | None:
        if deferred := self._deferred(node, node.op, node.left, node.right):
            return deferred
        node.left = _through("read", node.left)
        node.right = _through("read", node.right)
        return None

    def _compare(self, node: ast.Compare) -> ast.expr | None:
        if len(node.ops) == 1 and (
            deferred := self._deferred(node, node.ops[0], node.left, node.comparators[0])
        ):
            return deferred
        operands = [node.left, *node.comparators]
        for place, operand in enumerate(operands):
            before = node.ops[place - 1] if place else None
            after = node.ops[place] if place < len(node.ops) else None
            is_read_before = before is not None and not isinstance(before, ast.Is | ast.IsNot)
            if is_read_before or (type(after) in _OPERATORS and not _suspends(operands[place + 1])):
                operands[place] = _through("read", operand)
        node.left, *node.comparators = operands
        return None

    def _deferred(
        self, node: ast.expr, operator: ast.AST, left: ast.expr, right: ast.expr
    ) -> ast.expr | None:
        """In `view + await x` the view is read after the wait, which may be what orders the read."""
        if type(operator) not in _OPERATORS or not isinstance(left, _MAY_BE_A_VIEW) or not _suspends(right):
            return None
        name = ast.copy_location(ast.Constant(_OPERATORS[type(operator)]), node)
        return _hook("operate", name, left, right, at=node)

    def _unaryop(self, node: ast.UnaryOp) -> None:
        node.operand = (
            _tested(node.operand) if isinstance(node.op, ast.Not) else _through("read", node.operand)
        )

    def _boolop(self, node: ast.BoolOp) -> None:
        node.values[:-1] = map(_tested, node.values[:-1])

    def _if(self, node: ast.If | ast.While | ast.IfExp | ast.Assert) -> None:
        node.test = _tested(node.test)

    _while = _ifexp = _assert = _if

    def _formattedvalue(self, node: ast.FormattedValue) -> None:
        node.value = _through("read", node.value)

    def _augassign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            # Looking a name up once more has no effect.
            again = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            node.value = _hook("updated", again, node.value, at=node)
            return
        node.value = _through("read", node.value)
        if isinstance(target, ast.Attribute):
            target.value = _hook("attribute_updated", target.value, at=target.value)
        else:
            assert isinstance(target.value, ast.Call)
            target.value = _hook("item_updated", *target.value.args, at=target.value)

    def _assign(self, node: ast.Assign) -> None:
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = _through("each", node.value)

    def _for(self, node: ast.For) -> None:
        node.iter = _through("each", node.iter)

    def _comprehension(self, node: ast.comprehension) -> None:
        node.iter = _through("each", node.iter)
        node.ifs = list(map(_tested, node.ifs))

    def _starred(self, node: ast.Starred) -> None:
        if isinstance(node.ctx, ast.Load):
            node.value = _through("each", node.value)

    def _yieldfrom(self, node: ast.YieldFrom) -> None:
        node.value = _through("each", node.value)

    def _return(self, node: ast.Return) -> None:
        if node.value and self._is_in_coroutine:
            node.value = _hook("returned", node.value, at=node)


class _Rewritten(NamedTuple):
    code: types.CodeType
    lines: SourceLines
    # The same file as Python would compile it.
    plain: types.CodeType


@functools.lru_cache(maxsize=256)
def _rewritten(source: str, path: str, has_pytests_asserts: bool = False) -> _Rewritten:
    tree = ast.parse(source, path)
    lines = marks_of(tree, source)
    if has_pytests_asserts:
        # Only a function that pytest has rewritten comes here, so pytest is installed.
        importlib.import_module("_pytest.assertion.rewrite").rewrite_asserts(tree, source.encode(), path)
    plain = compile(tree, path, "exec", dont_inherit=True, optimize=0)
    code = compile(_Rewriter().visit(tree), path, "exec", dont_inherit=True, optimize=0)
    return _Rewritten(_with_hooks(code), lines, plain)


def _with_hooks(code: types.CodeType) -> types.CodeType:
    constants = [
        _with_hooks(each) if isinstance(each, types.CodeType) else hooks if _is_placeholder(each) else each
        for each in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))


def _is_placeholder(constant: object) -> bool:
    return isinstance(constant, str) and constant == _HOOKS


class CheckedCode:
    """Compiles the code of one rank."""

    def __init__(self, rank: RankChecker) -> None:
        self._files = rank.local.sites.files
        self._findings = rank.findings

    def of_file(self, source: str | bytes, path: str) -> types.CodeType | None:
        """None if it cannot be rewritten."""
        text = source if isinstance(source, str) else importlib.util.decode_source(source)
        try:
            rewritten = _rewritten(text, path)
        except RecursionError:
            self._warn(path, "one of its expressions is nested too deeply; split that up")
            return None
        self._files[path] = rewritten.lines
        return rewritten.code

    def of_function(self, code: types.CodeType) -> types.CodeType:
        """A function from Python comes as bytecode, so its source is found again."""
        path = code.co_filename
        # Dataclasses and named tuples make methods from text that is not kept, and that touches no array.
        is_generated = path.startswith("<") and not code.co_flags & inspect.CO_COROUTINE
        has_pytests_asserts = any("@pytest_ar" in each.co_names for each in _codes_in(code))
        try:
            rewritten = _rewritten("".join(linecache.getlines(path)), path, has_pytests_asserts)
        except (SyntaxError, RecursionError):
            rewritten = _rewritten("", path)
        pairs = zip(_namesakes(code, rewritten.plain), _namesakes(code, rewritten.code), strict=False)
        alike = [(plain, checked) for plain, checked in pairs if _outline(plain) == _outline(code)]
        # Only lambdas on one line can have the same outline.
        exact = [pair for pair in alike if pair[0] == code] or alike
        if len(exact) == 1:
            self._files[path] = rewritten.lines
            return exact[0][1]
        if not is_generated:
            self._warn(
                f"{code.co_qualname} in {path}", "its source is gone or has changed; run it from a file"
            )
        return code

    def _warn(self, what: str, why: str) -> None:
        self._findings.warn(f"what {what} does to arrays itself was not checked for races, since {why}")


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _namesakes(code: types.CodeType, module: types.CodeType) -> list[types.CodeType]:
    return [each for each in _codes_in(module) if _heading(each) == _heading(code)]


def _heading(code: types.CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_firstlineno, code.co_freevars


def _outline(code: types.CodeType) -> tuple[object, ...]:
    """Bytecode also depends on the rest of the file. These do not, and most edits change them."""
    literals = [repr(each) for each in code.co_consts if isinstance(each, int | float | str | bytes)]
    return code.co_varnames, code.co_names, literals
