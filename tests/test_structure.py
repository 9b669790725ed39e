"""The rules of docs/architecture.md that import-linter's layers do not cover."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

import thinbit

ROOT = Path(thinbit.__file__).parent
PRIVATE = re.compile(r"_[a-z]\w*", re.IGNORECASE)
DOCUMENTED = {"_asdict", "_replace", "_fields", "_exit"}
"""Of NamedTuple and os."""


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def inherited(tree):
    """The names of the files from which it takes base classes of thinbit's own."""
    bases = {ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and bases & {alias.name for alias in node.names}:
            file = ROOT.parent.joinpath(*node.module.split(".")).with_suffix(".py")
            yield from defined(ast.parse(file.read_text())) if file.is_relative_to(ROOT) and file.exists() else ()


def used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield str(getattr(node.args[1], "value", ""))


def foreign_private_names(source):
    tree = ast.parse(source)
    return set(filter(PRIVATE.fullmatch, used(tree))) - {*defined(tree), *inherited(tree)} - DOCUMENTED


def test_only_compat_uses_private_names_that_it_does_not_define():
    found = {str(file.relative_to(ROOT)): foreign_private_names(file.read_text()) for file in ROOT.rglob("*.py")}
    assert "_int_mm" in found["compat/aten.py"]
    assert {file: names for file, names in found.items() if names and not file.startswith("compat/")} == {}


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("thinbit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
