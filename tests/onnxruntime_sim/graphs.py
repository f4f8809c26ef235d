"""Small graphs, each written to show one of ONNX Runtime's habits."""

import random

import numpy
import onnx
from onnx import numpy_helper, parser

RANDOM = numpy.random.default_rng(0)


def save(path, inputs, body, constants=None, outputs="y", external=False):
    """`constants` maps a name to its value, or to a tuple: the shape of a random fp32 weight."""
    header = '<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1, "custom": 1]>'
    model = parser.parse_model(f"{header} graph ({inputs}) => ({outputs}) {{ {body} }}")
    for node in model.graph.node:
        node.name = node.output[0]
    for name, value in (constants or {}).items():
        array = RANDOM.random(value, "float32") if isinstance(value, tuple) else numpy.asarray(value)
        array = array.astype("float32") if array.dtype == "float64" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    return path


def random_graph(path, seed):
    """Branching products of a few widths. Odd seeds keep their weights outside the file, in another order."""
    chance = random.Random(seed)
    widths, lines, weights = {"x": 256}, [], {}
    for number in range(40):
        name, source = f"t{number}", chance.choice(list(widths)[-4:])
        kind = chance.choice(["MatMul", "MatMul", "Relu", "Neg", "Concat"])
        other = chance.choice(list(widths))
        if kind == "MatMul":
            other, widths[name] = f"w{number}", chance.choice([64, 256, 256, 384, 1024])
            weights[other] = (widths[source], widths[name])
        else:
            widths[name] = widths[source] + widths[other] * (kind == "Concat")
        call = {"MatMul": f"MatMul({source}, {other})", "Concat": f"Concat<axis=1>({source}, {other})"}
        lines.append(f"{name} = {call.get(kind, f'{kind}({source})')}")
    ends = [name for name in widths if not any(f"{name})" in line or f"{name}," in line for line in lines)]
    lines.append(f"y = Concat<axis=1>({', '.join(ends)})")
    weights = dict(chance.sample(sorted(weights.items()), len(weights)))
    return save(path, f"float[{('batch', 700, '?')[seed % 3]}, 256] x", "\n".join(lines), weights, external=seed % 2)


TOKENS, FIXED_TOKENS = "float[batch, sequence, 64] x", "float[8, 128, 64] x"
IMAGE, FIXED_IMAGE = "float[batch, 8, height, width] x", "float[batch, 8, 64, 64] x"
CONVOLUTIONS = (
    """a = Conv(x, w1) b = BatchNormalization(a, c, c, c, c) r = Relu(b) p = Pad(r, pads) d = Conv(p, w2)
    s = Sigmoid(d) q = Mul(d, s) e = Add(q, r) f = Relu(e) g = Clip(f, zero, six) y = ConvTranspose(g, w3)""",
    {"w1": (16, 8, 1, 1), "c": (16,), "w2": (16, 16, 3, 3), "w3": (16, 4, 2, 2), "pads": [0, 0, 1, 1] * 2}
    | {"zero": 0.0, "six": 6.0},
)
FEED_FORWARD = (
    """mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) square = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(square) safe = Add(variance, epsilon) root = Sqrt(safe) unit = Div(centred, root)
    scaled = Mul(unit, scale) norm = Add(scaled, shift) up = MatMul(norm, w1) biased = Add(up, b1)
    d = Div(biased, root2) e = Erf(d) f = Add(e, one) g = Mul(biased, f) gelu = Mul(g, half)
    down = MatMul(gelu, w2) out = Add(down, b2) skip = Add(out, x)
    n = LayerNormalization(skip, scale, shift) y = Neg(n)""",
    {"two": 2.0, "epsilon": 1e-5, "root2": 2**0.5, "one": 1.0, "half": 0.5, "scale": (64,), "shift": (64,)}
    | {"w1": (64, 256), "b1": (256,), "w2": (256, 64), "b2": (64,)},
)
ATTENTION = (
    """shape = Shape(x) b = Gather(shape, i0) s = Gather(shape, i1) b1 = Unsqueeze(b, first) s1 = Unsqueeze(s, first)
    target = Concat<axis=0>(b1, s1, heads) split = Reshape(x, target) q = Transpose<perm=[0,2,1,3]>(split)
    k = Transpose<perm=[0,1,3,2]>(q) product = MatMul(q, k) scores = Div(product, four) p = Softmax(scores)
    y = MatMul(p, q)""",
    {"i0": 0, "i1": 1, "first": [0], "heads": [4, 16], "four": 4.0},
)
GATED = (
    """square = Pow(x, two) mean = ReduceMean<axes=[-1]>(square) safe = Add(mean, epsilon) root = Sqrt(safe)
    unit = Div(x, root) norm = Mul(unit, scale) gate = MatMul(norm, w1) s = Sigmoid(gate) silu = Mul(gate, s)
    up = MatMul(norm, w2) both = Mul(silu, up) y = MatMul(both, w3)""",
    {"two": 2.0, "epsilon": 1e-5, "scale": (64,), "w1": (64, 256), "w2": (64, 256), "w3": (256, 64)},
)
TANH_GELU = (
    """n = Neg(x) half = Mul(n, c05) cube = Pow(n, c3) small = Mul(cube, c004) sum = Add(n, small) inner = Mul(sum, c08)
    t = Tanh(inner) gate = Add(t, c1) gelu = Mul(half, gate) y = Neg(gelu)""",
    {"c05": 0.5, "c3": 3.0, "c004": 0.044715, "c08": 0.7978845608, "c1": 1.0},
)
PACKED_HEADS = (
    """packed = MatMul(x, w) r = Reshape(packed, target) t = Transpose<perm=[2,0,3,1,4]>(r) q = Gather(t, i0)
    k = Gather(t, i1) v = Gather(t, i2) kt = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(q, kt)
    biased = Add(scores, bias) p = Softmax(biased) y = MatMul(p, v)""",
    {"w": (64, 192), "target": [0, 0, 3, 4, 16], "i0": 0, "i1": 1, "i2": 2, "bias": (4, 128, 128)},
)
CHANNELS_LAST = (
    """a = Transpose<perm=[0,2,3,1]>(x) b = MatMul(a, w) c = Transpose<perm=[0,3,1,2]>(b) d = Mul(c, gain) e = Add(d, x)
    f = Transpose<perm=[0,2,3,1]>(e) g = MatMul(f, w) y = Resize(g, , scales)""",
    {"w": (8, 8), "gain": (8, 1, 1), "scales": [1.0, 2.0, 2.0, 1.0]},
)
HABITS = {
    "gated": (TOKENS, *GATED),
    "tanh gelu": (TOKENS, *TANH_GELU),
    "packed heads": (FIXED_TOKENS, *PACKED_HEADS),
    "channels last": (IMAGE, *CHANNELS_LAST),
    "negated mask": (TOKENS, "m = IsNaN(x) n = Not(m) a = Neg(x) b = Where(n, a, x) y = Neg(b)", {}),
    "free image": (IMAGE, *CONVOLUTIONS),
    "fixed image": (FIXED_IMAGE, *CONVOLUTIONS),
    "weights listed as inputs": (f"{FIXED_IMAGE}, float[16, 8, 1, 1] w1", *CONVOLUTIONS),
    "feed-forward": (TOKENS, *FEED_FORWARD),
    "fixed feed-forward": (FIXED_TOKENS, *FEED_FORWARD),
    "attention": (TOKENS, *ATTENTION),
    "fixed attention": (FIXED_TOKENS, *ATTENTION),
    "folded transpose": (TOKENS, "t = Transpose(w) a = MatMul(x, t) y = MatMul(a, w)", {"w": (512, 64)}),
    "common expression": (TOKENS, "a = Exp(x) b = Exp(x) i = Identity(b) c = Mul(a, i) y = Add(c, a)", {}),
    "softmax across rows": (TOKENS, "a = Neg(x) b = Softmax<axis=1>(a) y = Neg(b)", {}),
    "no kernel": (TOKENS, "a = Neg(x) b = Atan(a) c = Add(b, a) y = Neg(c)", {}),
    "fused attention": (
        TOKENS,
        "a = Neg(x) b = com.microsoft.Attention<num_heads=4>(a, w, bias) y = Neg(b)",
        {"w": (64, 192), "bias": (192,)},
    ),
    "rotary": (
        FIXED_TOKENS,
        """a = Neg(x) b = com.microsoft.RotaryEmbedding<num_heads=4>(a, start, table, table)
        c = com.microsoft.SkipSimplifiedLayerNormalization(b, a, scale) y = Neg(c)""",
        {"start": [0], "table": (128, 8), "scale": (64,)},
    ),
    "dynamic quantisation": (
        TOKENS,
        "a = Neg(x) q, scale, zero = DynamicQuantizeLinear(a) p = MatMulInteger(q, w, zero) y = Cast<to=1>(p)",
        {"w": numpy.ones((64, 256), "int8")},
    ),
    "spectrogram": (
        "float[8, 8192, 1] x",
        "a = Neg(x) s = STFT(a, step, window) y = Neg(s)",
        {"step": 128, "window": (256,)},
    ),
    "four-bit weights": (
        TOKENS,
        "a = com.microsoft.MatMulNBits<K=64, N=512, bits=4, block_size=32>(x, w, scales) y = Neg(a)",
        {"w": numpy.ones((512, 2, 16), "uint8"), "scales": (1024,)},
    ),
}
