"""The jobs in real transformers, PEFT and bitsandbytes, for the CUDA test double."""

import multiprocessing
import tempfile
from copy import deepcopy
from pathlib import Path

import peft
import torch
import transformers as hf
from transformers import Trainer  # slow to import: once, before the forks

_OPTIMIZERS = {"adamw": "adamw_torch", "adamw-fused": "adamw_torch_fused", "adam-8bit": "adamw_bnb_8bit"}


def auto_class_for(config, towers=False):
    is_causal = type(hf.AutoConfig.for_model(**deepcopy(config))) in hf.AutoModelForCausalLM._model_mapping
    return hf.AutoModelForCausalLM if is_causal and not towers else hf.AutoModelForImageTextToText


def built(config, auto_class=None):
    auto_class = auto_class or auto_class_for(config)
    return auto_class.from_config(hf.AutoConfig.for_model(**deepcopy(config)), dtype=torch.bfloat16)


def with_lora(model, job):
    targets = job.lora_targets.split(",") if job.lora_targets else "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules=targets, task_type="CAUSAL_LM"))


def peaks(cases, measure=None):
    """The allocated peak of each (config, scenario), in a process of its own."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for config, *_ in cases:
        auto_class_for(config)._model_mapping[type(hf.AutoConfig.for_model(**deepcopy(config)))]  # imports its module
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(measure or _peak, cases, chunksize=1)


def answer_questions_about_values(job):
    """No kernel runs, so transformers can't find them out."""
    hf.masking_utils.find_packed_sequence_indices = lambda position_ids: None
    hf.masking_utils.fast_all = lambda mask: not job.padding


def _peak(config, job):
    answer_questions_about_values(job)
    with tempfile.TemporaryDirectory() as folder:
        built(config).save_pretrained(folder)
        (_train if job.training else generate)(_loaded(folder, config, job), job, Path(folder))
    return torch.cuda.max_memory_allocated()


def _loaded(folder, config, job):
    options = {"dtype": torch.float32 if job.autocast and not job.quantize else torch.bfloat16, "device_map": 0}
    if job.quantize:
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=job.quantize == "int4-double",
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = auto_class_for(config).from_pretrained(folder, attn_implementation=job.attention, **options)
    if job.quantize and job.autocast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return with_lora(model, job) if job.lora else model


def generate(model, job, _=None):
    steps = iter([True] * job.generate + [False])
    hf.GenerationMixin._has_unfinished_sequences = lambda *_, **__: next(steps)
    prompt = torch.ones(job.batch, job.sequence, dtype=torch.long, device="cuda")
    model.generate(prompt, max_new_tokens=job.generate, do_sample=False)


def _train(model, job, folder):
    tokens = torch.ones(job.sequence, dtype=torch.long)
    arguments = hf.TrainingArguments(
        folder / "out",
        max_steps=2,
        per_device_train_batch_size=job.batch,
        gradient_accumulation_steps=job.accumulate,
        bf16=bool(job.precision),
        optim=_OPTIMIZERS[job.optimizer_used],
        gradient_checkpointing=bool(job.checkpointing),
        save_strategy="no",
        report_to="none",
    )
    samples = [dict.fromkeys(("input_ids", "attention_mask", "labels"), tokens)] * (2 * job.batch * job.accumulate)
    trainer = Trainer(model, arguments, train_dataset=samples)
    for printer in (hf.ProgressCallback, hf.PrinterCallback):
        trainer.remove_callback(printer)
    trainer.train()
