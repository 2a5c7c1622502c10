"""From the text of a formula to its terms. formulaic parses it, with R's operators."""

import ast
import functools
import io
import keyword
import operator
import re
import tokenize
from collections.abc import Iterator
from typing import Any, NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize as formula_tokens
from formulaic.parser.types import ASTNode, Operator, OrderedSet, Token

from jaxglm._model.formula.hints import hint

_QUOTED = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|`([^`]*)`""")
_ENCODED = re.compile(r"\b_quoted_([0-9a-f]*)_\b")
# Python's `or` and `and` bind as loosely as R's | and &. The marker tells them from the user's own.
_MARKER = "_logic_"
_AS_IN_R = frozendict({"^": "**", "|": f"or {_MARKER} or", "&": f"and {_MARKER} and"})


class Parsed(NamedTuple):
    response: Any  # formulaic's factor, or None
    terms: Any  # a formulaic formula, without the offsets
    offsets: list[Any]
    factors: list[Any]  # all that the right side names, even to take them away


def python_tree(code: str) -> ast.expr:
    """Parse a Python expression in which backticks may enclose a name."""
    tree = ast.parse(_encoded(code), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (quoted := _ENCODED.fullmatch(node.id)):
            node.id = bytes.fromhex(quoted[1]).decode()
    return tree


def _encoded(code: str) -> str:
    """With a Python name in place of each name in backticks."""
    return _QUOTED.sub(
        lambda m: m[0] if m[1] is None else f" _quoted_{m[1].encode().hex()}_ ", code
    ).strip()


class _Logic(ast.NodeTransformer):
    """Puts | and & back, with the operands that R would give them."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        values = [x for x in node.values if not (isinstance(x, ast.Name) and x.id == _MARKER)]
        if len(values) == len(node.values):
            return node
        op = ast.BitOr() if isinstance(node.op, ast.Or) else ast.BitAnd()
        return functools.reduce(lambda a, b: ast.BinOp(a, op, b), values)


def _in_python(code: str) -> str:
    """An expression that means in Python what this one does in R."""
    if _AS_IN_R.keys().isdisjoint(code):
        return code
    tokens = tokenize.generate_tokens(io.StringIO(" ".join(_encoded(code).splitlines())).readline)
    words = " ".join(_AS_IN_R.get(token.string, token.string) for token in tokens)
    tree = _Logic().visit(ast.parse(words.strip(), mode="eval"))
    return _ENCODED.sub(lambda m: f"`{bytes.fromhex(m[1]).decode()}`", ast.unparse(tree))


def _translated(text: str) -> str:
    """The formula with its Python expressions rewritten.

    This comes first, since formulaic drops the parentheses that Python's precedence does not need.
    """
    pieces, end = [], 0
    for token in formula_tokens(text):
        if token.kind is Token.Kind.PYTHON and (code := _in_python(token.token)) != token.token:
            start = text.index(token.token, max(end, token.source_start))
            pieces += [text[end:start], code]
            end = start + len(token.token)
    return "".join([*pieces, text[end:]])


def _within(nested: Any, parents: Any) -> Any:
    common = functools.reduce(operator.mul, parents)
    return OrderedSet(term * common for term in nested)


class _Operators(DefaultOperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        # In R, x %in% g is x:g alone, and binds more tightly than * does.
        nesting = Operator("in", arity=2, precedence=250, associativity="left", to_terms=_within)
        return [nesting if x.symbol == "in" else x for x in super().operators]


_PARSER = DefaultFormulaParser(operator_resolver=_Operators())


def _leaves(node: Any, added: bool = True) -> Iterator[tuple[Any, bool]]:
    """Each factor, and whether it is a term that is added by itself."""
    if not isinstance(node, ASTNode):
        yield node.to_factor(), added
        return
    symbol, operands = node.operator.symbol, list(node.args)
    if symbol in ("**", "^") and not isinstance(operands[0], ASTNode):
        raise ValueError("a power of one term is that term again. For a square, write I(x**2)")
    for i, operand in enumerate(operands):
        minuend = symbol == "-" and i == 0 and len(operands) == 2
        yield from _leaves(operand, added and (symbol in ("+", "|") or minuend))


def _is_offset(factor: Any) -> bool:
    if factor.eval_method.value != "python":
        return False
    match python_tree(factor.expr):
        case ast.Call(ast.Name("offset")):
            return True
    return False


def _names_in(factor: Any) -> list[str]:
    if factor.eval_method.value != "python":
        return [factor.expr]
    nodes = list(ast.walk(python_tree(factor.expr)))
    called = [x.func for x in nodes if isinstance(x, ast.Call)]
    return [name for x in nodes if x not in called and (name := name_read(x)) is not None]


def name_read(node: ast.AST) -> str | None:
    """The name that a node is, as x and Q("x") are."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            return name
    return None


def parse(text: str, columns: list[str]) -> Parsed:
    """A dot stands for the `columns` that the response does not read."""
    try:
        return _parsed(_translated(text), columns)
    except (FormulaicError, SyntaxError, ValueError, tokenize.TokenError) as error:
        reason = str(error).splitlines()[0].removesuffix(" (<unknown>, line 1)").rstrip(".")
        advice = "" if type(error) is ValueError else hint(text)
        for name in filter(keyword.iskeyword, columns):
            if isinstance(error, SyntaxError) and re.search(rf"\b{name}\b", text):
                advice = f" Python reserves the name {name}, so inside a call write Q({name!r})."
        raise ValueError(f"Cannot read the formula {text!r}: {reason}.{advice}") from None


def _parsed(text: str, columns: list[str]) -> Parsed:
    tree = _PARSER.get_ast(text)
    *left, right = (
        tree.args if isinstance(tree, ASTNode) and tree.operator.symbol == "~" else [tree]
    )
    if left and isinstance(left[0], ASTNode):
        raise FormulaicError(
            "its left side must be one response. For binomial counts, pass `trials=` or write "
            "cbind(successes, failures); for many, pass `responses=`"
        )
    response = left[0].to_factor() if left else None
    leaves = list(_leaves(right))
    if any(_is_offset(factor) and not added for factor, added in leaves):
        raise ValueError(
            "offset() must be a term that is added by itself. Put any arithmetic inside it, as in "
            "offset(-x)"
        )
    context = {
        "__formulaic_variables_available__": columns,
        "__formulaic_variables_used_lhs__": [] if response is None else _names_in(response),
    }
    terms = _PARSER.get_terms_from_ast(right, context=context).root
    if not isinstance(terms, OrderedSet):
        raise ValueError("it has several parts, and random effects are not fitted")
    if any(x.expr == "1" and x.eval_method.value == "lookup" for t in terms for x in t.factors) or (
        "1" in columns and any(token.token == "." for token in formula_tokens(text))
    ):
        raise ValueError(
            "a column named 1 would be taken for the intercept. Rename the columns, as with "
            "add_prefix('x')"
        )
    if response is not None and any(list(term.factors) == [response] for term in terms):
        raise ValueError(f"the response `{response.expr}` is on the right side too")
    offsets = [term.factors[0] for term in terms if _is_offset(term.factors[0])]
    others = formulaic.Formula([term for term in terms if term.factors[0] not in offsets])
    return Parsed(response, others, offsets, [factor for factor, _ in leaves])
