"""`fp4pass bench`: our kernels beside their peers, in one run."""
