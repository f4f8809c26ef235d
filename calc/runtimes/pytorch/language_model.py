"""The whole program of a language model's job, statement by statement. A test runs it, and compares the peaks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from calc.runtimes.change import Section, Snippet
from calc.runtimes.pytorch import snippets
from calc.scenario import NOTHING_FROZEN, Scenario
from calc.sources.transformers.model import LanguageModel

_AUTO_CLASSES = {
    "image-text-to-text": "AutoModelForImageTextToText",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "feature-extraction": "AutoModel",
}
_DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_EMA = Snippet("ema = torch.optim.swa_utils.AveragedModel(model)", Section.OPTIMIZER)


@dataclass(frozen=True)
class Loading:
    """A snippet's source. Those of one model are equal, so that the statement is printed once."""

    model: LanguageModel

    def __call__(self, job: Scenario) -> str:
        model, variant, imports = self.model, self.model.variant(job), ""
        sees = model.takes_images and variant.towers and variant.task == "text-generation"
        auto_class = _AUTO_CLASSES.get("image-text-to-text" if sees else variant.task, "AutoModelForCausalLM")
        options = ['attn_implementation="eager"'] * (variant.eager and not model.decoder.sinks)
        if model.quantisation:
            job = replace(job, quantize=None)
            if variant.dequantised:
                imports = f"from transformers import {(config := _DEQUANTISERS[model.quantisation.method])}\n"
                options.append(f"quantization_config={config}(dequantize=True)")
        return imports + snippets.from_pretrained(job, auto_class, model.decoder.dtype, options)


def training_pass(job: Scenario) -> str:
    share = f" / {job.accumulate}" * (job.accumulate > 1)
    forward = snippets.under_autocast(job, "output = model(**batch, use_cache=False)")
    backward = f"(output.loss{share}).backward()" if share else "output.loss.backward()"
    one = f"{forward}\n{backward}\ndel output"
    several = snippets.block("for batch in batches", one, f"{job.accumulate} of them, each of {job.batch or 1}")
    return f"model.train()\noptimizer.zero_grad()\n{several if share else one}\noptimizer.step()"


def trainer(job: Scenario) -> str:
    library, kind = ("trl", "SFTTrainer") if job.loop == "sft" else ("transformers", "Trainer")
    data = "train_dataset=dataset" + ", eval_dataset=validation_set" * bool(job.validation_batch)
    return f"from {library} import {kind}\ntrainer = {kind}(model, arguments, {data})"


def _inputs(job: Scenario) -> str:
    """With an image, they are all that the processor returns."""
    return "**batch" if job.image else "inputs"


def inference_pass(job: Scenario) -> str:
    return snippets.inference_pass(job, _inputs(job))


def generation(job: Scenario) -> str:
    return snippets.under_autocast(job, f"output = model.generate({_inputs(job)}, max_new_tokens={job.generate})")


EXPANDABLE = Snippet(
    'import os\nos.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"', Section.ENVIRONMENT
)
FREEZING = Snippet("early_layers.requires_grad_(False)")
CHECKPOINTING = Snippet("model.gradient_checkpointing_enable()")
OPTIMIZER = Snippet(snippets.new_optimizer, Section.OPTIMIZER)
ARGUMENTS = Snippet(snippets.training_arguments, Section.LOOP)
TRAINING_PASS = Snippet(training_pass, Section.LOOP)
INFERENCE_PASS = Snippet(inference_pass, Section.LOOP)
FULLY_SHARD = Snippet(snippets.fully_shard, Section.DISTRIBUTION)
DDP = Snippet("model = torch.nn.parallel.DistributedDataParallel(model.cuda())", Section.DISTRIBUTION)
_DISTRIBUTION: Mapping[str | None, Snippet] = {
    **dict.fromkeys(("ddp", "zero1"), DDP),
    **dict.fromkeys(("fsdp", "zero2"), FULLY_SHARD),
    "data-parallel": Snippet("model = torch.nn.DataParallel(model)", Section.DISTRIBUTION),
}


def loading(model: LanguageModel) -> Snippet:
    return Snippet(Loading(model), Section.LOADING)


def statements(model: LanguageModel, job: Scenario) -> Iterator[Snippet]:
    if job.allocator == "pytorch-expandable":
        yield EXPANDABLE
    yield loading(model)
    if job.freeze and job.freeze != NOTHING_FROZEN:
        yield FREEZING
    if job.with_trainer:
        yield from (ARGUMENTS, Snippet(trainer, Section.LOOP))
    elif job.training:
        yield from [CHECKPOINTING] * job.checkpoints
        yield from [_DISTRIBUTION[job.strategy]] if job.strategy in _DISTRIBUTION else []
        yield from (OPTIMIZER, *[_EMA] * job.ema, TRAINING_PASS)
    else:
        yield Snippet(generation, Section.LOOP) if job.generate else INFERENCE_PASS
