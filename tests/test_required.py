"""With FP4PASS_TEST_REQUIRE, a test fails where it would be skipped for want of something."""

import os
import re
import subprocess
import sys

import pytest

from tests.conftest import MISSING, is_forbidden_skip
from tests.support.emulator import needs_gcc
from tests.support.helpers import ROOT, needs_shared
from tests.support.tensorrt_helpers import needs_tensorrt

TESTS = """
import pytest
from tests.support.helpers import needs_shared

@needs_shared
def test_data(): pass
def test_library(): pytest.importorskip("no_such_library")
def test_tool(): pytest.skip("the emulator needs g++")
def test_other(): pytest.skip("too slow without a GPU")
"""


def test_skips_of_the_required_kinds_fail(tmp_path):
    (tmp_path / "test_functions.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text(
        "import pytest; pytest.importorskip('no_such_library')"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-rfEs", str(tmp_path)]
    settings = {"FP4PASS_TEST_REQUIRE": "data,extras", "FP4PASS_TEST_DATA": str(tmp_path / "none")}
    result = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        env=os.environ | settings,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    failed = re.findall(r"^(?:FAILED|ERROR) \S*?(test_\w+)(?:\.py)?(?: |$)", result.stdout, re.M)
    assert sorted(failed) == ["test_data", "test_library", "test_module"], result.stdout
    assert result.returncode == 1 and "2 skipped" in result.stdout


@pytest.mark.parametrize(
    ("marker", "kind"), [(needs_shared, "data"), (needs_gcc, "tools"), (needs_tensorrt, "extras")]
)
def test_only_its_own_kind_forbids_a_skip(marker, kind):
    reason = marker.kwargs["reason"]
    assert [other for other in MISSING if is_forbidden_skip(reason, [other])] == [kind]
    assert not is_forbidden_skip(reason, [])


def test_every_optional_import_gives_a_reason_that_is_recognised():
    for file in ROOT.glob("tests/**/*.py"):
        for reason in re.findall(r'importorskip\([^)]*reason="([^"]+)"', file.read_text()):
            assert is_forbidden_skip(reason, MISSING), f"{file.name}: {reason}"
