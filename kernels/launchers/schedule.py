"""How the blocks of a launch share its tiles, as cuda/schedule.cuh carries it out."""

from typing import NamedTuple


class Split(NamedTuple):
    blocks: int
    streamed: int  # the tiles that are cut along K; see cuda/schedule.cuh


def split(tiles: int, steps: int, slots: int) -> Split:
    """Share the tiles among `slots` blocks (stream-K).

    Cutting a tile costs a round trip through L2.
    """
    if tiles >= slots:
        nearly_whole_waves = tiles >= 0.95 * slots * -(-tiles // slots)
        # With a full wave more to cut, no tile falls into more than two parts.
        return Split(slots, 0 if nearly_whole_waves else slots + tiles % slots)
    most = tiles * min(8, max(1, steps // 4))
    even = min(most, slots // tiles * tiles)  # no block has parts of two tiles
    blocks = even if even >= 0.9 * min(slots, most) else min(slots, most)
    return Split(blocks, 0 if blocks == tiles else tiles)
