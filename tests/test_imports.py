"""Which parts of the package may import which."""

import ast
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support.helpers import ROOT

PACKAGE = ROOT / "fp4pass"


def imported_parts(source):
    """The modules and packages directly under fp4pass that it imports, in functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    paths = (f"{name}.__init__".split(".") for name in names)
    return {path[1] for path in paths if path[0] == "fp4pass"}


@pytest.fixture(scope="module")
def imports():
    found = defaultdict(set)
    for part in PACKAGE.iterdir():  # one by one, as rglob does not follow the links among them
        for file in [part] if part.suffix == ".py" else part.resolve().rglob("*.py"):
            found[part.stem] |= imported_parts(file.read_text()) - {part.stem}
    return dict(found)


def test_every_spelling_of_an_import_counts():
    source = "import fp4pass.a.b, os\nfrom fp4pass import c\ndef f(): from fp4pass.d.e import g"
    assert imported_parts(source) == {"a", "c", "d"}
    assert imported_parts("import fp4pass") == {"__init__"}


def test_kernels_are_below_lowering_which_is_below_the_rest(imports):
    assert imports["kernels"] == set()
    assert imports["lowering"] == {"kernels"}


def test_the_graph_toolkit_is_below_recognition_and_fusion(imports):
    assert not imports["graph"] & {"recognise", "fusion"}
    assert "recognise" not in imports["fusion"]


def test_no_two_parts_import_each_other(imports):
    assert not [(a, b) for a in imports for b in imports[a] if a < b and a in imports.get(b, ())]


LAZY = """
import sys
from fp4pass import QuantLinear
import fp4pass

ours = [f"fp4pass.{name}" for name in "pipeline recognise fusion graph loading tensorrt".split()]
heavy = {*ours, "transformers", "tensorrt", "tensorrt_rtx", "torch_tensorrt"}
assert not heavy & set(sys.modules), sorted(heavy & set(sys.modules))
for name in fp4pass.__all__:
    getattr(fp4pass, name)
"""


@pytest.mark.quick
def test_a_layer_needs_neither_the_pass_nor_the_loader_and_every_public_name_resolves():
    result = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
