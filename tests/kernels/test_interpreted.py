import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import TEST_ALL

# These take minutes between them. The linear tests decode every format.
SLOW = [
    "padding_rows and nvfp4",
    "gpt_oss_width",
    "crowded or repeated or (expert_widths and not 80)",
    "test_experts and matches_the_reference and not nvfp4 and not fp8_block",
]


@pytest.mark.parametrize(
    "tests",
    [
        "test_linear.py",
        "test_experts.py",
        "test_field_faults.py",
        "test_attend.py",
        "test_causal_conv.py",
        "test_delta_rule.py",
        "test_delta_layer.py",
        "test_cached_attention.py",
        "test_attention_layer.py",
        pytest.param(
            "test_field_faults.py::test_gate_and_up_are_not_swapped", marks=pytest.mark.quick
        ),
    ],
)
def test_the_kernel_tests_pass_in_tritons_interpreter(tests):
    """The interpreter must be chosen before Triton is imported, so it gets a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name(tests))]
    command += ["-p", "tests.support.interpreting"]
    if not TEST_ALL:
        command += ["-k", " and ".join(f"not ({case})" for case in SLOW)]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
