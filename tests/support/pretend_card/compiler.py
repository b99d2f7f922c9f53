"""One rule of the allocation compiler in newer ComfyUIs, as read in comfy-aimdo's source.

A tensor on the card that outlives the block which made it must not be freed later in the same call of the model.
"""

import weakref

import comfy.cli_args

from .tensors import LEDGER


def compile_allocations(network, blocks):
    call = {"block": None, "is_open": False, "failed": False}

    def allocated(storage):
        if call["block"] is not None:
            weakref.finalize(storage, freed, call["block"], call["id"])

    def freed(block, made_in):
        call["failed"] |= call["is_open"] and made_in is call["id"] and call["block"] is not block

    def begin(*_):
        is_on = not getattr(comfy.cli_args.args, "disable_comfy_compiler", False)
        call.update(is_open=is_on, id=object(), failed=False)

    def end(*_):
        call["is_open"] = False
        if call["failed"]:
            raise RuntimeError("aimdo memory compile error")

    LEDGER.on_allocation = allocated
    network.register_forward_pre_hook(begin)
    network.register_forward_hook(end)
    for block in blocks:
        block.register_forward_pre_hook(lambda block, _: call.update(block=block))
        block.register_forward_hook(lambda *_: call.update(block=None))
