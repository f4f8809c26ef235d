"""The changes that keep a GGUF on the card, and the lines that make them."""

from collections.abc import Iterator

from calc.engine.result import Estimate
from calc.runtimes.change import Change, Harm, Snippet, when
from calc.runtimes.llamacpp.buffers import CELLS
from calc.runtimes.llamacpp.fit import SHORTEST_CONTEXT
from calc.scenario import Scenario
from calc.sources.gguf.structure import Structure

_ALL_LAYERS = 999
# With the bits for each weight that a file must have for the mix to be a step down.
_SMALLER_MIXES = {"q8_0": 9.0, "q6_k": 7.0, "q5_k_m": 6.0, "q4_k_m": 5.2, "iq4_xs": 4.6, "q3_k_m": 4.2, "q2_k": 3.5}


def llama_server(job: Scenario) -> str:
    flags = {
        "-c": job.context and job.context * (job.batch or 1),
        "-np": job.batch,
        "-ngl": job.gpu_layers,
        "--n-cpu-moe": job.cpu_experts or None,
        "-b": job.ubatch if (job.ubatch or 0) > 2048 else None,
        "-ub": job.ubatch,
        "-ctk": job.kv_precision,
        "-ctv": job.kv_precision,
        "-fa": job.attention and ("off" if job.attention == "eager" else "on"),
    }
    words = (f"{flag} {value}" for flag, value in flags.items() if value is not None)
    return " ".join(['llama-server -m "$MODEL"', *words]) + _file(job)


def ollama_serve(job: Scenario) -> str:
    flash = 0 if job.attention == "eager" else 1 if job.attention or job.kv_precision else None
    variables = {
        "CONTEXT_LENGTH": job.context,
        "NUM_PARALLEL": job.batch,
        "KV_CACHE_TYPE": job.kv_precision,
        "FLASH_ATTENTION": flash,
    }
    words = (f"OLLAMA_{name}={value}" for name, value in variables.items() if value is not None)
    parameters = {"num_gpu": job.gpu_layers, "num_batch": job.ubatch}
    lines = (f"# In the Modelfile: PARAMETER {name} {value}" for name, value in parameters.items() if value is not None)
    return "\n".join([" ".join([*words, "ollama serve"]) + _file(job), *lines])


def _file(job: Scenario) -> str:
    return f"  # with a file in {job.quantize.upper()}" if job.quantize else ""


def changes(model: Structure, now: Estimate, context: int, code: Snippet, moves_experts: bool) -> Iterator[Change]:
    """`context` is the least that the job accepts. All but the first share one harm, and so rank in this order."""
    job, server = now.scenario, now.server

    def change(title: str, cost: str, setting: str, values: list[int] | list[str]) -> Change:
        return Change(title, Harm.RESULTS, cost, code, [{setting: each, "loop": job.loop} for each in values])

    only_margin = (
        server and not now.fits and job.gpu_layers is None and server.needed_bytes <= (now.capacity_bytes or 0)
    )
    cost = "It takes memory that --fit would leave to other programs."
    yield Change(
        "Put every layer on the card", Harm.SPEED, cost, code, when(only_margin, gpu_layers=_ALL_LAYERS, loop=job.loop)
    )
    types = [] if job.attention == "eager" else {None: ["q8_0", "q4_0"], "q8_0": ["q4_0"]}.get(job.kv_precision, [])
    yield change(
        "Keep the KV cache in {kv_precision}", "q8_0 costs little accuracy, and q4_0 more.", "kv_precision", types
    )
    halved = [each for n in range(1, 32) if (each := (context >> n) // CELLS * CELLS) >= SHORTEST_CONTEXT]
    yield change("Limit the context to {context} tokens", "The model forgets what came before.", "context", halved)
    yield change(
        "Keep the experts of {cpu_experts} layers on the CPU",
        "It writes more slowly, and reads prompts much more slowly.",
        "cpu_experts",
        [*range((job.cpu_experts or 0) + 1, len(model.blocks) + 1)] if model.experts and moves_experts else [],
    )
    bits = 8 * model.bytes / sum(each.elements for each in {*model.tensors})
    yield change(
        "Use a file in {quantize}",
        "Fewer bits cost accuracy, below four most. The size is the stock mix's, and a publisher's may differ.",
        "quantize",
        [mix for mix, least in _SMALLER_MIXES.items() if bits > least],
    )
    layers = model.layers if job.gpu_layers is None else min(job.gpu_layers, model.layers)
    cost = "The CPU computes the others, many times more slowly."
    experts_are_enough = model.experts and server and server.starts and server.gpu_layers == model.layers
    fewer = [] if experts_are_enough and not now.fits else [*range(layers - 1, 0, -1)]  # what --fit does is faster
    yield change("Put only {gpu_layers} layers on the card", cost, "gpu_layers", fewer)
