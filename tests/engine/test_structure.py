"""The rules of the engine's structure that the linter of imports cannot see."""

import ast
from pathlib import Path

from zeroshard import _engine

FOLDER = Path(_engine.__file__).parent
TREES = {path.relative_to(FOLDER).as_posix(): ast.parse(path.read_text()) for path in FOLDER.rglob("*.py")}


def files_with(matches):
    return {name for name, tree in TREES.items() if any(map(matches, ast.walk(tree)))}


def test_no_part_is_handed_the_whole_engine():
    def takes_it(node):
        declared = getattr(node, "annotation", None)
        return declared is not None and any(
            isinstance(each, ast.Name) and each.id in ("Engine", "Sharded") for each in ast.walk(declared)
        )

    builders = {"attach/assembly.py", "attach/late_optimizers.py"}
    for_the_layers_above = {"attach/registry.py", "attach/manager.py"}
    assert files_with(takes_it) == builders | for_the_layers_above


def test_only_the_device_layer_compares_a_devices_type():
    def compares(node):
        return isinstance(node, ast.Compare) and isinstance(node.left, ast.Attribute) and node.left.attr == "type"

    assert {name.partition("/")[0] for name in files_with(compares)} == {"device"}
