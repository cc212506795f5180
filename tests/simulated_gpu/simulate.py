"""Run Triga's CUDA branches on a simulated card, and print a line of JSON for each result.

usage: python simulate.py CARD count MODEL [key=value ...]    a full-size model's launches, bytes and cubins
       python simulate.py CARD numbers MODEL PRECISION        a tiny one's gaps to the plain path, in the interpreter
       python simulate.py CARD planted [numbers]              what each of some planted faults comes to

A process can have only one card, which must be there before torch is.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cards


def results(card, job, *arguments):
    import cubins
    from fake_gpu import FakeGPU
    from interpreted_gpu import InterpretedGPU

    if job == "count":
        import full_size

        gpu = FakeGPU(card)
        yield from full_size.count(gpu, arguments[0], arguments[1:])
        cubins.assemble(gpu.kernels.values(), card)
        yield "cubins", len(gpu.kernels)
    elif job == "numbers":
        import numbers_check

        yield from numbers_check.gaps(InterpretedGPU(card), *arguments).items()
    else:
        import planted

        yield from planted.outcomes(card, *arguments)


if __name__ == "__main__":
    name, *work = sys.argv[1:]
    scratch = TemporaryDirectory()  # What is compiled for a card that is not there must not reach a real one.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch.name
    if "numbers" in work:
        os.environ["TRITON_INTERPRET"] = "1"
    sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("benchmarks", "tests/support")]
    for result in results(cards.install(name), *work):
        print(json.dumps(result, ensure_ascii=False), flush=True)
