"""Families that are not built here are captured from transformers."""

import pytest

import calc
from calc import Error, Scenario
from tests.language_models.configs import model_of

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = SMALL | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
WHISPER = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "d_model": 48}
WHISPER |= {"encoder_layers": 1, "decoder_layers": 1}
WAV2VEC2 = SMALL | {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}


def test_without_transformers_one_sentence_gives_the_command(monkeypatch):
    monkeypatch.setattr("calc.sources.transformers.captured.find_spec", lambda _: None)
    with pytest.raises(Error, match=r"model_type 'bert', which takes transformers to build: pip install transformers"):
        model_of(BERT)


@pytest.mark.frameworks
def test_task_picks_the_head():
    model, job = model_of(BERT), {"mode": "train", "batch": 8, "sequence": 256}
    own, classifier = (calc.estimate(model, Scenario(**job, task=task)) for task in (None, "text-classification"))
    assert own.allocated_bytes - classifier.allocated_bytes > 8 * 256 * 30522 * 4
    assert {row.name: row.shape for row in classifier.weights}["classifier.weight"] == (2, 64)
    short = model_of(BERT, max_position_embeddings=300)
    assert calc.advice.limit(short, Scenario(gpu="t4", task="text-classification"), "sequence").largest == 300
    with pytest.raises(Error, match=r"no bert for object-detection\. Set task to one of: text-generation, text-cl"):
        calc.estimate(model, Scenario(task="object-detection"))
    with pytest.raises(Error, match="'bert', for which vLLM is not simulated"):
        calc.estimate(model, Scenario(loop="vllm"))


@pytest.mark.frameworks
@pytest.mark.parametrize(("config", "length"), [(WHISPER, 3000), (WAV2VEC2, 160_000)], ids=["whisper", "wav2vec2"])
def test_audio_models_get_their_usual_inputs(config, length):
    model, job = model_of(config), Scenario(mode="train", batch=3)
    tensors = calc.tensors(model, job)
    assert (3, length) in {(tensors[each.name].shape[0], tensors[each.name].shape[-1]) for each in model.inputs}
    assert calc.estimate(model, job).parts["optimizer"]


@pytest.mark.frameworks
def test_no_code_is_fetched_and_no_size_keeps_it_busy():
    remote = {"auto_map": {"AutoModel": "acme/code--modeling.Model"}, "_attn_implementation": "acme/kernel"}
    assert calc.estimate(model_of(BERT | remote)).allocated_bytes == calc.estimate(model_of(BERT)).allocated_bytes
    with pytest.raises(Error, match=r"'unheard_of', which transformers [\d.]+ lacks"):
        calc.estimate(model_of(remote | {"model_type": "unheard_of"}))
    with pytest.raises(Error, match="num_hidden_layers must be at most 1,024"):
        model_of(BERT, num_hidden_layers=10**9)
