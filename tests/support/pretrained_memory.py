"""Usage: pretrained_memory.py transformers|diffusers WARM_UP FOLDER... Prints private memory's peak and the size.

Each float folder is loaded in float32 from bfloat16, so that no weight can stay mapped, and is then saved and opened.
"""

import gc
import json
import sys
import threading

import diffusers
import torch
import transformers
from private_memory import private_bytes, watch

from quant_core.integrations.diffusers import QuantCoreConfig
from quant_core.support.heap import trim_heap


def measured(load, *args, **kwargs):
    gc.collect()
    trim_heap()
    readings[:] = [start := private_bytes()]
    model = load(*args, dtype=torch.float32, **kwargs)
    return model, max(*readings, private_bytes()) - start


if __name__ == "__main__":
    library, *folders = sys.argv[1:]
    load = (
        transformers.LlamaForCausalLM if library == "transformers" else diffusers.FluxTransformer2DModel
    ).from_pretrained
    readings, results = [], []
    threading.Thread(target=watch, args=(readings,), daemon=True).start()
    for folder in folders:
        model, quantizing = measured(load, folder, quantization_config=QuantCoreConfig("int8"))
        model.save_pretrained(f"{folder}-int8")
        del model
        model, opening = measured(load, f"{folder}-int8")
        results.append({"quantizing": quantizing, "opening": opening, "size": model.get_memory_footprint()})
        del model
    print(json.dumps(results[1:]))
