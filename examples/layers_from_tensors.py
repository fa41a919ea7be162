"""Build a block of experts from packed tensors that you already have."""

import torch

import fp4pass


def mxfp4(experts: int, n: int, k: int) -> fp4pass.QuantWeight:
    codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8)  # two to a byte
    scales = torch.full((experts, n, k // 32), 127 - 5, dtype=torch.uint8)  # 2^-5
    return fp4pass.QuantWeight(codes, scales, "mxfp4")


block = fp4pass.QuantExperts(gate=mxfp4(8, 64, 128), up=mxfp4(8, 64, 128), down=mxfp4(8, 128, 64))

hidden = torch.randn(3, 128)
topk_weights, topk_ids = torch.randn(3, 8).softmax(-1).topk(2)  # the router is yours
print("output", tuple(block(hidden, topk_ids, topk_weights).shape))
