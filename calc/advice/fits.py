"""What one card can run: the gallery's language models, each with the mildest way to run it and to fine-tune it."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod

from calc.advice.estimator import Estimator, Progress, no_progress, with_progress
from calc.core.errors import Error
from calc.core.gc_pause import gc_paused
from calc.core.text import counted
from calc.devices import HOST, Card, find_card, has_bf16
from calc.engine.result import Verdict
from calc.graph import example, gallery, gallery_names
from calc.runtimes.interface import ServerRuntime
from calc.runtimes.registry import RUNTIMES
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel

SHORTEST_SERVED, SHORTEST_TUNED = 4096, 1024  # tokens: a way that leaves room for fewer is of little use
HOW_IT_IS_RUN = (
    f"Each is the mildest way that leaves room for {SHORTEST_SERVED:,} tokens to run or {SHORTEST_TUNED:,} to "
    "fine-tune, at batch 1. A GGUF is a stock mix under llama.cpp, so its size is a guess. Serving is with vLLM, or "
    "with generate on a card too old for that. Fine-tuning is with Trainer in half precision, with checkpointing."
)

_LENGTHS = sorted(length << doublings for length in (1024, 1536) for doublings in range(18))
_LOSS_BYTES = 12  # for each logit in float32: its log-softmax, that one's gradient, and its own
_MOMENTS_BYTES = 4  # for each weight that trains: Adam's two, in half precision
_DESKTOP = ("gtx", "rtx", "gb10")  # how the ids of cards for desktops and laptops start
_PLACE = ("gpu", "budget", "occupied", "calibration")


@dataclass(frozen=True)
class Way:
    label: str
    longest: int  # tokens, at batch 1: a round number, or the model's own limit
    verdict: Verdict  # at that length. It is tight only where no way fits
    scenario: Scenario


@dataclass(frozen=True)
class ModelRow:
    name: str  # in the gallery
    title: str
    parameters: int
    serving: Way | None
    fine_tuning: Way | None
    gguf: Way | None = None


@dataclass(frozen=True)
class Fits:
    rows: tuple[ModelRow, ...]  # the smallest model first
    desktop: bool = False  # or no card is named

    @property
    def columns(self) -> dict[str, str]:
        """The titles, by a row's field. What most owners of such a card do comes first."""
        running = [("gguf", "GGUF"), ("serving", "Serve")]
        return dict([*(running if self.desktop else running[::-1]), ("fine_tuning", "Fine-tune")])

    @property
    def sentence(self) -> str:
        served = [row for row in self.rows if row.serving]
        tuned = [row for row in self.rows if row.fine_tuning]
        local = [row for row in self.rows if row.gguf]
        if not (served or tuned or local):
            return "None of these models fits."
        serves = f"serves {counted(len(served), 'model')}" + (f", up to {served[-1].title}" if served else "")
        tunes = f"fine-tunes {len(tuned)}, up to {tuned[-1].title}" if tuned else "fine-tunes none"
        runs = f"runs {len(local)} as a GGUF" + (f", up to {local[-1].title}" if local else "")
        running = f"{runs}; {serves}" if self.desktop else f"{serves}; {runs}"
        return f"Of these {len(self.rows)}, it {running}; and {tunes}."


@gc_paused()
def fits(scenario: Scenario, progress: Progress = no_progress) -> Fits:
    """Of the scenario it reads only where the jobs run: the card, the budget, and what others hold."""
    if not (scenario.gpu or scenario.budget) or scenario.gpu == HOST:
        raise Error("There is no card to fill. Set gpu to a card, like rtx-4090, or budget to an amount, like 8GiB.")
    place = Scenario(**{name: getattr(scenario, name) for name in _PLACE})
    card = find_card(scenario.gpu, scenario.calibration) if scenario.gpu else None
    names = [name for name, path in zip(gallery_names(), gallery().values(), strict=True) if path.suffix == ".json"]
    rows: list[ModelRow] = []
    for name in with_progress(names, progress):
        model = example(name)
        assert isinstance(model, LanguageModel)
        serving = _mildest(model, _ways_to_serve(model, place, card), SHORTEST_SERVED)
        tuning = _mildest(model, _ways_to_tune(place, card, bool(model.quantisation)), SHORTEST_TUNED)
        gguf = _mildest(model, _ways_as_gguf(model, place), SHORTEST_SERVED)
        rows.append(ModelRow(name, model.name, model.parameters, serving, tuning, gguf))
    return Fits(tuple(sorted(rows, key=lambda row: row.parameters)), not card or card.id.startswith(_DESKTOP))


def _ways_as_gguf(model: LanguageModel, place: Scenario) -> dict[str, Scenario]:
    mixes = ("mxfp4_moe",) if model.quantisation else ("q8_0", "q4_k_m")
    ways = {mix.upper().removesuffix("_MOE"): replace(place, loop="llama.cpp", quantize=mix) for mix in mixes}
    if model.decoder.experts:
        label, smallest = [*ways.items()][-1]
        ways[f"{label}, experts on CPU"] = replace(smallest, cpu_experts=len(model.decoder.mixers))
    return ways


def _ways_to_serve(model: LanguageModel, place: Scenario, card: Card | None) -> dict[str, Scenario]:
    job = replace(place, loop="vllm")
    server = RUNTIMES[job.runtime]
    if isinstance(server, ServerRuntime) and not (card and server.refusal(job, card)):
        job = server.suited(model, job)
        narrower = "fp8" if not card or has_bf16(card) else "int8", "gptq-int4"
    else:
        job, narrower = replace(place, generate=1, precision="fp16"), ("int8", "int4")
    formats = {"as stored": None} | ({} if model.quantisation else dict(zip(("8-bit", "4-bit"), narrower, strict=True)))
    return {label: replace(job, quantize=each) for label, each in formats.items()}


def _ways_to_tune(place: Scenario, card: Card | None, quantised: bool) -> dict[str, Scenario]:
    """Under Trainer, with checkpointing. fp16 weights don't train, so without bf16 the full way keeps them in fp32."""
    half = "bf16" if not card or has_bf16(card) else "fp16"
    job = replace(place, mode="train", loop="trainer", checkpointing="blocks", precision=half)
    ways = {"full": job if half == "bf16" else replace(job, precision="amp-fp16"), "LoRA": replace(job, lora=16)}
    return ways if quantised else ways | {"QLoRA": replace(job, lora=16, quantize="int4-double")}


def _mildest(model: LanguageModel, ways: dict[str, Scenario], shortest: int) -> Way | None:
    positions = model.decoder.max_position_embeddings
    lengths = [*(length for length in _LENGTHS if shortest <= length < positions), positions]
    estimator = Estimator(model, ())

    def is_beyond(verdict: Verdict, job: Scenario) -> bool:
        return not estimator.probe(job).may_reach(verdict)

    for enough in ((Verdict.FITS,), (Verdict.FITS, Verdict.TIGHT)):
        for label, way in ways.items():
            most = _most_tokens(model, way)
            jobs = [_of_length(way, length) for length in lengths if length <= most]
            # Bisect on the tensors alone, which takes no replay. The answer is seldom more than one length below.
            for at in reversed(range(bisect_left(jobs, True, key=partial(is_beyond, enough[-1])))):
                if (verdict := estimator.verdict(jobs[at])) in enough:
                    return Way(label, lengths[at], Verdict(str(verdict)), jobs[at])
    return None


def _of_length(job: Scenario, tokens: int) -> Scenario:
    return replace(job, context=tokens) if job.serving else replace(job, sequence=tokens - (job.generate or 0))


def _most_tokens(model: LanguageModel, job: Scenario) -> float:
    """A bound from the weights and the logits alone. It spares the slowest simulations."""
    room = find_card(job.gpu, job.calibration).usable_bytes if job.gpu else job.budget or 0
    is_packed = job.quantize or (model.quantisation and not job.training)
    room -= model.parameters * (8 if job.quantize in ("fp8", "int8") else 4 if is_packed else 16) // 8
    if not job.training:
        return inf if room > 0 or job.cpu_experts else 0
    trained = 0 if job.lora else sum(prod(each.shape) for each in model.whole.state_dict.values() if not each.unused)
    return (room - _MOMENTS_BYTES * trained) / (_LOSS_BYTES * model.decoder.vocabulary)
