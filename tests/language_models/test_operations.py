"""The operations that are recorded for language models, against PyTorch's count of transformers on the test double."""

from math import prod

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import calc
from tests import drycuda
from tests.language_models import real
from tests.language_models.configs import CONFIGS, model_of

pytestmark = pytest.mark.frameworks

TUNE = {"mode": "train", "batch": 2, "sequence": 512, "padding": False}
CASES = {
    "llama": ("llama", TUNE),
    "eager attention": ("gemma2", TUNE | {"attention": "eager"}),
    "LoRA": ("llama", TUNE | {"lora": 16}),
    "experts": ("mixtral", TUNE),
    "latent attention": ("deepseek_v3", TUNE),
    "linear attention": ("qwen3_5_text", TUNE),
    "generating": ("qwen3", {"batch": 2, "sequence": 8, "generate": 16, "padding": False}),
}


def grouped_product(a, b, *_, out_shape, **__):
    """The counter has no formula for it. A weight's gradient has the groups in its result."""
    return 2 * prod(a) * out_shape[-1]


def count(family, settings):
    job, formulas = calc.Scenario(**settings), {torch.ops.aten._grouped_mm: grouped_product}
    formulas[torch.ops.aten.convolution_backward] = lambda *_, **__: 0  # it ignores groups, and this one is tiny
    model = real.built(CONFIGS[family]).cuda().train(job.training)
    model.set_attn_implementation(job.attention or "sdpa")
    model = real.with_lora(model, job) if job.lora else model
    tokens = torch.ones(job.batch, job.sequence, dtype=torch.long, device="cuda")
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        if job.training:
            model(tokens, labels=tokens).loss.backward()
        else:
            real.generate(model, job)
    return counter.get_total_flops()


def count_all():
    hf.masking_utils.find_packed_sequence_indices = lambda position_ids: None
    hf.masking_utils.fast_all = lambda mask: True
    return {name: count(*case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def counted():
    return drycuda.call(count_all, env={"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": "NO"})


@pytest.mark.parametrize("case", CASES)
def test_the_operations_are_those_that_pytorch_counts(case, counted):
    family, settings = CASES[case]
    result = calc.estimate(model_of(CONFIGS[family]), calc.Scenario(gpu="a100-80gb", **settings))
    assert result.timing.operations == pytest.approx(counted[case], rel=0.005)


def test_quantised_layers_multiply_as_much_and_also_expand_their_weights():
    def timed(quantize):
        job = calc.Scenario(gpu="t4", precision="fp16", lora=8, quantize=quantize, **TUNE)
        return calc.estimate(model_of(hidden_size=4096), job).timing

    plain = timed(None)
    assert timed("int4").operations == timed("int8").operations == plain.operations
    assert min(timed("int4").seconds, timed("int8").seconds) > plain.seconds
    assert any(note.guess and "outliers" in note.text for note in timed("int8").notes)


def test_generating_counts_the_tokens_that_it_makes_and_a_server_has_no_time():
    timing = calc.estimate(model_of(), calc.Scenario(gpu="t4", batch=3, sequence=900, generate=100)).timing
    assert timing.tokens == 300
    assert calc.estimate(model_of(), calc.Scenario(gpu="a10", loop="vllm")).step_seconds is None
