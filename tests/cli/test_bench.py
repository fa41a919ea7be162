"""`fp4pass bench`, but for its clock and its peers, which need a GPU."""

import pytest

import fp4pass
from fp4pass.bench import timing
from fp4pass.bench.cases import Case
from fp4pass.bench.peers import CONTENDERS
from fp4pass.cli import bench
from fp4pass.preferences import Preferences

CASES = [Case("mxfp4", 64, 32, device="cpu"), Case("nvfp4", 64, 32, 4, 2, device="cpu")]


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr("fp4pass.bench.cases._ROTATED_BYTES", 1)
    monkeypatch.setattr(timing, "time_calls", lambda call, count: (2.0, call(0)))
    monkeypatch.setattr(timing, "bytes_per_microsecond", lambda: 1000)
    monkeypatch.setattr(
        bench, "CONTENDERS", {name: CONTENDERS[name] for name in ("fp4pass", "bf16")}
    )


def test_rows():
    rows = [row for case in CASES for row in bench._measure(case, [1], Preferences("fp8"))]
    dense = {"op": "linear", "format": "mxfp4", "shape": "64x32", "tokens": 1, "us": 2.0}
    dense["floor_us"] = 1.09  # 1024 bytes of codes and 64 of scales
    assert rows[:2] == [{**dense, "kernel": "fp4pass"}, {**dense, "kernel": "bf16"}]
    assert [(row["shape"], row["floor_us"]) for row in rows[2:]] == [("64x32 2/4", 6.91)]
    assert bench.table(rows).row_count == 2


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_result_is_not_reported(case):
    bench.CONTENDERS["marlin"] = lambda layer, *_: lambda *args: 1.03 * layer(*args)
    with pytest.raises(fp4pass.Error, match="marlin is wrong"):
        list(bench._measure(case, [70], Preferences("fp8")))
