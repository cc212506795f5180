"""Runs `triga` with float16 matrix products as a GPU's tensor cores do them: summed in float32, and rounded once.

A CPU without AVX-512 FP16 takes ten times as long over torch's own.
"""

import sys
import warnings

import torch

from triga import cli


def widened(product):
    def kernel(*operands, **options):
        dtype = operands[-1].dtype
        wide = torch.float32 if dtype == torch.float16 else dtype
        return product(*(operand.to(wide) for operand in operands), **options, out=torch.empty(0, dtype=wide)).to(dtype)

    return kernel


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    if not torch.cuda.is_available():
        with warnings.catch_warnings(action="ignore"):
            for name in ("mm", "addmm", "bmm"):
                library.impl(name, widened(getattr(torch, name)), "CPU")
    sys.exit(cli.main())
