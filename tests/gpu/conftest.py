import warnings

import pytest
import torch


@pytest.fixture
def gpus():
    """The number of GPUs to test on. It fails a test if there is none."""
    count = torch.cuda.device_count()
    assert count, "the gpu suite needs a GPU, and a CUDA build of torch"
    if count == 1:
        warnings.warn("one GPU: NCCL between ranks and weight broadcast are not checked", stacklevel=1)
    torch._dynamo.reset()
    return min(count, 4)
