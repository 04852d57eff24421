"""Imports point one way, and the public surface is the one that is promised."""

import ast
import subprocess
import sys

from kit.programs import ROOT

import tunecast

LAYERS = [
    {"errors", "folders", "progress", "processes", "config", "store", "sources"},
    {"tokenizer", "data", "llamacpp", "model", "training", "checks", "ollama", "report", "results", "engine"},
    {"stages"},
    {"job"},
    {"api", "__init__"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_only_the_flows_know_prefect():
    level = {name: at for at, names in enumerate(LAYERS) for name in names}
    for path in (package := ROOT / "pipeline" / "tunecast").rglob("*.py"):
        own = level[path.relative_to(package).parts[0].removesuffix(".py")]
        for name in imports(path):
            top, _, rest = name.partition(".")
            assert top not in ("prefect", "tunecast_flows"), path
            assert top != "tunecast" or level[rest.partition(".")[0]] <= own, f"{path} imports {name}"


def test_planning_imports_no_heavy_library():
    code = (
        "import sys, tunecast.api, tunecast_flows.launch; print({'torch', "
        "'transformers', 'prefect'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_exists():
    assert all(callable(getattr(tunecast, name)) for name in tunecast.__all__)
