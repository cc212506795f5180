"""What Triga adds inside vLLM's worker processes, which import this module for its `Extension`."""

import os
import pickle
import threading
from dataclasses import dataclass
from typing import Any

import psutil
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from triga.weights import unpack

BACKEND = "triga"


class Extension:
    """The methods that Triga adds to each of vLLM's workers."""

    def end_with(self, owner: int) -> None:
        """End this worker when the process `owner` ends.

        vLLM's processes outlive an owner that is killed, and keep its GPU. They all end when one worker does.
        """

        def watch(process: psutil.Process) -> None:
            process.wait()
            os._exit(1)

        threading.Thread(target=watch, args=[psutil.Process(owner)], daemon=True).start()


@dataclass
class Update(WeightTransferUpdateInfo):
    """One bucket of new weights, as vLLM's weight transfer carries it."""

    handle: bytes
    """A bucket's layout, and a function that borrows its bytes: see `triga.device.ipc_handle`."""


class Transfer(WeightTransferEngine):
    """Triga's back end for vLLM's weight transfer.

    vLLM's own back ends take CUDA tensors only. This one is the same on any device.
    """

    init_info_cls, update_info_cls = WeightTransferInitInfo, Update

    def init_transfer_engine(self, init_info: Any) -> None:
        """Do nothing, since the weights come with each call, and there is nothing to connect."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        layout, open_ipc_handle = pickle.loads(update_info.handle)
        # A copy, for vLLM holds on to a layer's tensors until the last has come, perhaps in a later bucket.
        self.model.load_weights(unpack(layout, open_ipc_handle().to(self.device, copy=True)).items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Do nothing, since there is no connection to close."""


WeightTransferEngineFactory.register_engine(BACKEND, Transfer)
