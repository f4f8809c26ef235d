"""Run a job's printed code as a user would, for the CUDA test double."""

import sys
import tempfile
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers as hf
import trl.trainer.sft_trainer  # noqa: F401 (slow to import: once, before the forks)
from torch.utils._pytree import tree_map
from trl.kernels import chunked_logprob

from tests.language_models import real


class _NoKernel:
    """The double runs no Triton. These kernels work in place, so nothing is lost to the peak."""

    def __getitem__(self, grid):
        return lambda *_, **__: None


def peaks(cases):
    """Of each (config, scenario, code)."""
    datasets.disable_progress_bars()
    return real.peaks(cases, _peak)


def _peak(config, job, code):
    real.answer_questions_about_values(job)
    _answer_for_trl()
    with tempfile.TemporaryDirectory() as folder:
        _save(config, job, Path(folder))
        sample = dict.fromkeys(("input_ids", "labels"), [1] * job.sequence)
        names = {"torch": torch, "name": folder, "validation_set": _dataset(sample, job.validation_batch or 1)}
        names["dataset"] = _dataset(sample, 2 * job.batch * job.accumulate)
        if not job.with_trainer:
            names["batch"] = _on_the_card(hf.default_data_collator([sample] * job.batch), config, job)
            names["batches"], names["inputs"] = [names["batch"]] * job.accumulate, names["batch"]["input_ids"]
        quiet = f"Arguments(\n output_dir={folder!r}, num_train_epochs=1, save_strategy='no', disable_tqdm=True,"
        exec(code.replace("Arguments(", quiet).replace("Config(\n", quiet.replace("Arguments", "Config")), names)
        if job.with_trainer:
            names["trainer"].remove_callback(hf.PrinterCallback)
            names["trainer"].train()
        elif job.training:
            exec(code[code.index("model.train()") :], names)  # a step with the optimizer's state
    return torch.cuda.max_memory_allocated()


def _save(config, job, folder):
    real.built(config, real.auto_class_for(config, towers=bool(job.image))).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a", eos_token="c").save_pretrained(folder)


def _dataset(sample, size):
    return datasets.Dataset.from_list([sample] * size)


def _on_the_card(batch, config, job):
    """With an image, as each family's processor hands it over. What is read as values stays on the host."""
    batch = {name: each.cuda() for name, each in batch.items()}
    if not job.image:
        return batch
    family, patch = config["model_type"], config["vision_config"]["patch_size"]
    module = sys.modules[f"transformers.models.{family}.modeling_{family}"]
    module.torch_compilable_check = lambda *_: None  # that the text has a place for each of the image's tokens
    rows, columns = (side // patch for side in job.image)
    shape = (job.batch, 3, *job.image)
    if family == "gemma3":
        batch["token_type_ids"] = torch.ones_like(batch["input_ids"])
    else:
        _place_qwens_positions(module)
        shape = (job.batch * rows * columns, 6 * patch**2)
        batch["image_grid_thw"] = torch.tensor([[1, rows, columns]] * job.batch)
        batch["position_ids"] = torch.zeros(3, job.batch, job.sequence, dtype=torch.long, device="cuda")
    return batch | {"pixel_values": torch.zeros(shape, dtype=torch.bfloat16, device="cuda")}


def _place_qwens_positions(module):
    def moved(function):
        return lambda *arguments, **keywords: tree_map(torch.Tensor.cuda, function(*arguments, **keywords))

    for name in {"get_vision_position_ids", "get_vision_interpolation_indices_and_weights"} & {*vars(module)}:
        setattr(module, name, moved(getattr(module, name)))
    if text := getattr(module, "Qwen3VLTextModel", None):
        text._deepstack_process = lambda _, hidden, places, features: hidden + features.sum()


def _answer_for_trl():
    """Every token has a label, so a mask selects them all."""
    chunked_logprob._forward_kernel = chunked_logprob._backward_kernel = _NoKernel()
    index = torch.Tensor.__getitem__

    def select(tensor, key):
        is_mask = isinstance(key, torch.Tensor) and key.dtype == torch.bool and key.is_cuda
        return (
            tensor.clone(memory_format=torch.contiguous_format).flatten(0, key.ndim - 1)
            if is_mask
            else index(tensor, key)
        )

    def scatter(tensor, mask, source):
        return tensor + source.sum().to(tensor.dtype)

    torch.Tensor.__getitem__, torch.Tensor.masked_scatter = select, scatter
