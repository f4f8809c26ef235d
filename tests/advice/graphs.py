"""Small graphs with the awkward traits that advice has to cope with."""

from tests.graph.graphs import proto

IMAGE = "g (float[batch, 3, height, width] x) => (y)"
FEATURES = "g (float[batch, 64] x) => (y)"


def needs_multiples_of_32():
    body = "a = Conv<strides = [32, 32]>(x, down)  b = ConvTranspose<strides = [32, 32]>(a, up)  y = Add(x, b)"
    return proto(f"{IMAGE} {{ {body} }}", down=(8, 3, 32, 32), up=(8, 3, 32, 32)).SerializeToString()


def runs_just_above_multiples_of_32():
    """Its two branches agree where the side leaves a remainder below 8."""
    body = "a = Conv<strides = [32, 32]>(x, wide)  b = Conv<strides = [32, 32]>(x, narrow)  y = Concat<axis = 1>(a, b)"
    return proto(f"{IMAGE} {{ {body} }}", wide=(8, 3, 32, 32), narrow=(8, 3, 8, 8)).SerializeToString()


def with_layer_named(name):
    model = proto(f"{FEATURES} {{ y = MatMul(x, w) }}", **{name: (64, 32)})
    [node] = model.graph.node
    node.name = node.input[1] = name
    return model.SerializeToString()


def with_layers_in_one_module():
    body = "a = MatMul(x, w1)  b = MatMul(a, w2)  c = MatMul(b, w3)  y = MatMul(c, w4)"
    model = proto(f"{FEATURES} {{ {body} }}", **dict.fromkeys(("w1", "w2", "w3", "w4"), (64, 64)))
    for node in model.graph.node:
        node.name = f"/body/{node.output[0]}"
    return model.SerializeToString()
