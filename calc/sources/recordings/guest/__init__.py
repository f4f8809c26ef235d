"""The part of a dry run that lives in the user's own Python, beside their PyTorch.

It imports only the standard library, torch and itself, under another name, and runs on Python 3.10. Tensors "on the
card" are meta tensors that say they are on CUDA.

    overlay    keeps every write in a scratch folder       services   switches trackers and uploads off
    card       torch.cuda, for the named card              tensors    moving, copying and saving tensors on it
    kernels    autocast, and what CUDA dispatches to       values     what the script reads back
    recorder   writes down each operator and each free     pacing     shortens loaders, and ends the run

Captures use three of these too: `autocast`, `dispatching` and `fast_paths`.
"""
