"""A layer's MLP, or its mixture of experts."""

from collections.abc import Sequence

from calc.network.layers import NUMBER
from calc.sources.transformers.decoder import Experts
from calc.sources.transformers.writer import Writer


def feed_forward(net: Writer, x: str, layer: int, residual: str) -> str:
    decoder, experts = net.decoder, net.decoder.experts
    name = "mixer" if decoder.one_branch else "feed_forward" if experts and experts.style == "llama4" else "mlp"
    if not (experts and experts.layers[layer]):
        return _mlp(net, name, x, decoder.intermediate_of(layer))
    if experts.style == "gemma":
        return _beside_experts(net, _mlp(net, name, x, decoder.intermediate_of(layer)), residual, experts)
    with net.module(name):
        return _on_every_token(net, x, experts) if experts.style == "llama4" else _mixture(net, x, experts)


def _mlp(net: Writer, name: str, x: str, width: int) -> str:
    decoder = net.decoder
    with net.module(name):
        if decoder.mlp == "fused":
            gate, up = net.split(net.linear("gate_up_proj", x, 2 * width), width, width)
            net.hold(gate)
            inner = net.call("Mul", up, net.call(decoder.activation, gate))
        elif decoder.mlp == "plain":
            inner = net.call("SquaredRelu", net.linear("up_proj", x, width, bias=decoder.mlp_bias))
        else:
            gate = net.call(decoder.activation, net.linear("gate_proj", x, width, bias=decoder.mlp_bias))
            inner = net.call("Mul", gate, net.linear("up_proj", x, width, bias=decoder.mlp_bias))
        return net.linear("down_proj", inner, decoder.hidden, bias=decoder.mlp_bias)


def _mixture(net: Writer, x: str, experts: Experts) -> str:
    if not experts.shared_width:
        return _routed(net, x, experts)
    if experts.style == "deepseek":
        return net.call("Add", _routed(net, x, experts), _mlp(net, "shared_experts", x, experts.shared_width))
    shared = _mlp(net, "shared_expert", x, experts.shared_width)
    routed = _routed(net, x, experts)
    gate = net.call("Sigmoid", net.linear("shared_expert_gate", x, 1))
    return net.call("Add", routed, net.call("Mul", shared, gate))


def _beside_experts(net: Writer, dense: str, residual: str, experts: Experts) -> str:
    """Gemma 4 runs both an MLP and the experts, each between norms."""
    net.hold(dense, first := net.norm("post_feedforward_layernorm_1", dense))
    with net.module("router"):
        normed = net.norm("norm", residual, weighted=False)
        scaled = net.call("Mul", net.call("Mul", normed, net.parameter("scale", (net.decoder.hidden,))), NUMBER)
        shapes = [(*net.shape(dense)[:2], experts.active)] * 2
        weight = net.parameter("proj.weight", (experts.total, net.decoder.hidden))
        shares, chosen = net.several(
            "Router", scaled, weight, NUMBER, shapes=shapes, shares_in_float32=True, once_linear=((1, ("proj",)),)
        )
        scales = net.call("Resample", net.parameter("per_expert_scale", (experts.total,)), shape=shapes[0])
        shares = net.call("Mul", shares, scales)
    routed = _experts(net, net.norm("pre_feedforward_layernorm_2", residual), (shares, chosen), experts)
    net.hold(second := net.norm("post_feedforward_layernorm_2", routed))
    return net.call("Add", first, second)


def _on_every_token(net: Writer, x: str, experts: Experts) -> str:
    """transformers runs each of Llama 4's experts on every token, scaled to zero where it was not chosen."""
    hidden, scores = net.decoder.hidden, net.call("Sigmoid", net.linear("router", x, experts.total))
    with net.module("experts"):
        gate_up = net.parameter("gate_up_proj", (experts.total, hidden, 2 * experts.width))
        down = net.parameter("down_proj", (experts.total, experts.width, hidden))
        routed = net.call("DenseExperts", x, scores, gate_up, down)
    return net.call("Add", _mlp(net, "shared_expert", x, experts.shared_width), routed)


def _routed(net: Writer, x: str, experts: Experts) -> str:
    """`once_linear` gives, by the position of a weight among the inputs, the names that PEFT knows it by."""
    is_oss = experts.style == "gpt-oss"
    with net.module("router" if is_oss else "gate"):
        choice = net.several(
            "Router",
            x,
            net.parameter("weight", (experts.total, net.decoder.hidden)),
            net.parameter("bias", (experts.total,)) if is_oss else NUMBER,
            shapes=[("batch", "sequence", experts.active)] * 2,
            scores_in_float32=experts.style == "deepseek",
            shares_in_float32=experts.style == "mixtral",
            once_linear=((1, ("gate",)),) if experts.once_linear else (),
        )
    if not experts.latent_width:
        return _experts(net, x, choice, experts)
    routed = _experts(net, net.linear("fc1_latent_proj", x, experts.latent_width), choice, experts)
    return net.linear("fc2_latent_proj", routed, net.decoder.hidden)


def _experts(net: Writer, x: str, choice: Sequence[str], experts: Experts) -> str:
    is_oss, total, hidden = experts.style == "gpt-oss", experts.total, net.width(x)
    first, halves = ("up_proj", 1) if net.decoder.mlp == "plain" else ("gate_up_proj", 2)
    with net.module("experts"):
        return net.call(
            "Experts",
            x,
            *choice,
            net.parameter(first, (total, halves * experts.width, hidden), merged_from=halves * experts.apart),
            net.parameter("gate_up_proj_bias", (total, 2 * experts.width)) if is_oss else NUMBER,
            net.parameter("down_proj", (total, hidden, experts.width), merged_from=1 * experts.apart),
            net.parameter("down_proj_bias", (total, hidden)) if is_oss else NUMBER,
            activation="clamped" if is_oss else "gated" if halves == 2 else "squared",
            once_linear=((3, experts.once_linear[:-1]), (5, experts.once_linear[-1:])),
        )
