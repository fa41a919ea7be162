"""The linear layers that serving engines join into one matmul, which has one global scale."""

from collections import defaultdict
from collections.abc import Iterable

# Siblings, by the last part of their names.
_JOINED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv", "weights_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FIRST = {leaf: leaves[0] for leaves in _JOINED for leaf in leaves}


def groups(names: Iterable[str]) -> list[list[str]]:
    """Sort the names of layers into those that are joined. Any other is a group of its own."""
    found = defaultdict(list)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        found[parent, _FIRST.get(leaf, leaf)].append(name)
    return list(found.values())
