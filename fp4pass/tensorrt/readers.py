"""Two ways for a network to read a weight's tensors through a table: whole, or some experts'.

`decoded` gives table[code] for each 4-bit or 8-bit code in the bytes, as the table's length says.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass.tensorrt.network import Network, Value


@dataclass(frozen=True)
class Whole:
    net: Network

    def floats(self, tensor: Tensor) -> Value:
        return self.net.constant(tensor.float())

    def decoded(self, data: Tensor, table: Tensor) -> Value:
        """The codes pass through a dequantize layer, which TensorRT does not fold into floats.

        It reads them as signed, so adding half the range gives an index into the rotated table.
        """
        net, half = self.net, len(table) // 2
        codes = net.constant(data, "INT4" if half == 8 else "INT8")
        signed = net.dequantize(codes, net.constant(torch.ones((), dtype=torch.float32)), "FLOAT")
        return net.look_up(table.roll(half), net.cast(net.add(signed, half), "INT32"))


@dataclass(frozen=True)
class Gathered:
    """Turns a stack [E, ...] into [S, ...], and reads nothing of the other experts."""

    net: Network
    experts: Value  # [S]

    def floats(self, tensor: Tensor) -> Value:
        return self.net.look_up(tensor.float(), self.experts)

    def decoded(self, data: Tensor, table: Tensor) -> Value:
        """TensorRT gathers no constant of FP4, FP8, INT4 or INT8, so the bytes go as INT32 words.

        It has no shifts either. Code i of a word is its digit i in base 16 or 256: with
        q = floor(word / base^i), that is q - base * floor(q / base). Flooring makes this hold for
        a negative word too, which differs from its unsigned reading by a multiple of base^(i + 1).
        """
        net, base, per_byte = self.net, len(table), 2 if len(table) == 16 else 1
        _, rows, width = data.shape
        whole_words = data.view(torch.uint8).contiguous()
        if width % 4:
            whole_words = F.pad(whole_words, (0, -width % 4))
        words = net.look_up(whole_words.view(torch.int32)[..., None], self.experts)
        shifted = net.binary("FLOOR_DIV", words, base ** torch.arange(4 * per_byte))
        codes = net.sub(shifted, net.mul(net.binary("FLOOR_DIV", shifted, base), base))
        values = net.reshape(net.look_up(table, codes), (0, rows, whole_words.shape[2] * per_byte))
        return net.resize(values, -1, width * per_byte)
