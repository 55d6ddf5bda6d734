"""Finds a program that notes at its top whether it is the main process, and acts on that note after it has trained.

Once the first lead is lost, no worker has such a note, so none would save the model. A new worker must do that.
"""

import ast
import re
from operator import attrgetter

_TELLS_THE_RANK = re.compile(
    r"'(LOCAL_)?RANK'|\.(is_(local_)?main_process|(local_)?process_index|should_save|is_\w+_zero|(global_|local_)?rank)\b"
)
_TRAINS = ("train", "fit", "LightningCLI")


def acts_on_a_kept_rank(tree: ast.AST) -> bool:
    functions = {each.name: each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    nodes = sorted((each for each in ast.walk(tree) if hasattr(each, "lineno")), key=attrgetter("lineno"))
    kept: set[str] = set()
    has_trained = False
    for node in nodes:
        match node:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                has_trained |= name in _TRAINS
                # A function may be defined above the training, and be called after it.
                if has_trained and name in functions and not _trains(function := functions.pop(name)):
                    nodes += ast.walk(function)
            case ast.If(test=test) | ast.IfExp(test=test) if has_trained and _uses(test, kept):
                return True
            case (
                ast.Assign(targets=[target, *_], value=value)
                | ast.AnnAssign(target=target, value=value)
                | ast.NamedExpr(target=target, value=value)
            ) if value and not has_trained and _has_rank(value, kept):
                kept.update(map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target]))
    return False


def _trains(function: ast.AST) -> bool:
    calls = (each.func for each in ast.walk(function) if isinstance(each, ast.Call))
    return any(ast.unparse(each).rpartition(".")[2] in _TRAINS for each in calls)


def _has_rank(value: ast.expr, kept: set[str]) -> bool:
    """An object that was only given the rank, such as a trainer, is not itself a note of it."""
    is_object = isinstance(value, ast.Call) and ast.unparse(value.func).rpartition(".")[2][:1].isupper()
    return not is_object and (bool(_TELLS_THE_RANK.search(ast.unparse(value))) or _uses(value, kept))


def _uses(expression: ast.expr, kept: set[str]) -> bool:
    names = (each for each in ast.walk(expression) if isinstance(each, ast.Name | ast.Attribute))
    return not kept.isdisjoint(map(ast.unparse, names))
