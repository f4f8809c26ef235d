"""A layer's MLP, or its mixture of experts."""

from calc.network.layers import NUMBER
from calc.sources.transformers.decoder import Experts
from calc.sources.transformers.writer import Writer


def mlp(net: Writer, name: str, x: str, width: int) -> str:
    decoder = net.decoder
    with net.module(name):
        if decoder.fused_projections:
            gate, up = net.split(net.linear("gate_up_proj", x, 2 * width), width, width)
            net.hold(gate)
            gated = net.call("Mul", up, net.call(decoder.activation, gate))
        else:
            gate = net.call(decoder.activation, net.linear("gate_proj", x, width, bias=decoder.mlp_bias))
            gated = net.call("Mul", gate, net.linear("up_proj", x, width, bias=decoder.mlp_bias))
        return net.linear("down_proj", gated, decoder.hidden, bias=decoder.mlp_bias)


def mixture(net: Writer, x: str, experts: Experts) -> str:
    with net.module("mlp"):
        if not experts.shared_width:
            return _routed(net, x, experts)
        if experts.style == "deepseek":
            return net.call("Add", _routed(net, x, experts), mlp(net, "shared_experts", x, experts.shared_width))
        shared = mlp(net, "shared_expert", x, experts.shared_width)
        routed = _routed(net, x, experts)
        gate = net.call("Sigmoid", net.linear("shared_expert_gate", x, 1))
        return net.call("Add", routed, net.call("Mul", shared, gate))


def _routed(net: Writer, x: str, experts: Experts) -> str:
    """`once_linear` gives, by the position of a weight among the inputs, the names that PEFT knows it by."""
    hidden, names, is_oss = net.decoder.hidden, experts.once_linear, experts.style == "gpt-oss"

    def bias(name: str, *shape: int) -> str:
        return net.parameter(name, shape) if is_oss else NUMBER

    with net.module("router" if is_oss else "gate"):
        choice = net.several(
            "Router",
            x,
            net.parameter("weight", (experts.total, hidden)),
            bias("bias", experts.total),
            shapes=[("batch", "sequence", experts.active)] * 2,
            scores_in_float32=experts.style == "deepseek",
            shares_in_float32=experts.style == "mixtral",
            once_linear=((1, ("gate",)),) if names else (),
        )
    with net.module("experts"):
        stacked = not is_oss  # its checkpoints have a tensor for each expert
        return net.call(
            "Experts",
            x,
            *choice,
            net.parameter("gate_up_proj", (experts.total, 2 * experts.width, hidden), merged_from=2 * stacked),
            bias("gate_up_proj_bias", experts.total, 2 * experts.width),
            net.parameter("down_proj", (experts.total, hidden, experts.width), merged_from=1 * stacked),
            bias("down_proj_bias", experts.total, hidden),
            clamped=is_oss,
            once_linear=((3, names[:2]), (5, names[2:])),
        )
