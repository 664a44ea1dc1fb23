"""The rules of the project's layout."""

import ast
import graphlib
import re
from collections import Counter

from tests.fixtures.tiny import ROOT


def sources(*folders):
    found = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert found
    return {path: path.read_text(encoding="utf-8") for path in found}


def test_no_folder_holds_more_than_15_modules():
    paths = [*ROOT.glob("*.py"), *sources("support", "experiments", "benchmarks", "examples", "tests")]
    assert [folder for folder, n in Counter(path.parent for path in paths).items() if n > 15] == []


def test_support_neither_imports_nor_names_the_method():
    above = "|".join(["experiments", *(path.stem for path in ROOT.glob("*.py"))])
    names = r"<\|(continue|reflect|explore)\|>|reflect_status|\b(ORM|PPO)\b"
    forbidden = rf"^\s*(from|import) ({above})\b|{names}"
    assert [path for path, text in sources("support").items() if re.search(forbidden, text, re.M)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside a function, or only for a type checker, count too."""
    paths = [*ROOT.glob("*.py"), *sources("support", "experiments", "benchmarks", "examples")]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in modules else node.module for name in names)

    graph = {name: set(imported(path)) & set(modules) for name, path in modules.items()}
    assert {"model", "support.cli"} <= graph["ppo"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises CycleError, naming the circle


def test_no_test_file_imports_another():
    imports = r"^\s*(from|import) (tests|\.).*\btest_\w+"
    assert [path for path, text in sources("tests").items() if re.search(imports, text, re.M)] == []
