"""What the CUDA provider's kernels declare (core/providers/cuda and contrib_ops/cuda)."""

ALIASES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
IN_PLACE = {
    "Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Softsign",
    "ThresholdedRelu", "Gelu", "QuickGelu", "Trilu", "ScatterND", "Shrink",
}  # fmt: skip
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
QUANTISED = {
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv",
    "QLinearMatMul",
}  # fmt: skip
OWN_IN_THE_STANDARD_DOMAIN = {"SimplifiedLayerNormalization"}

HOST_OUTPUT = {"Shape", "Size", "MemcpyToHost"}
# The inputs that a kernel reads on the host: shapes, axes, limits
HOST_INPUTS = {
    "ConstantOfShape": (0,), "Range": (0, 1, 2), "MemcpyFromHost": (0,), "Slice": (1, 2, 3, 4), "Pad": (1, 2, 3),
    "Resize": (1, 2, 3), "Dropout": (1, 2), "OneHot": (1,), "NonMaxSuppression": (2, 3, 4), "If": (0,), "Loop": (0, 1),
    "LSTM": (4,), "GRU": (4,), "RNN": (4,), "GroupQueryAttention": (6,),
    **dict.fromkeys(
        (
            "Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "Upsample", "TopK", "CumSum", "Trilu",
            "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2",
            "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp",
        ),
        (1,),
    ),
}  # fmt: skip
# These have no CUDA kernel, so they run on the CPU and their weights stay there.
HOST_ONLY = {
    "DynamicQuantizeLinear", "ConvInteger", "QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul",
    "QLinearConcat", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool",
    "QLinearGlobalAveragePool", "QGemm", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulIntegerToFloat",
    "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Celu", "Hardmax", "LpPool",
    "GlobalLpPool", "MeanVarianceNormalization", "STFT", "Unique",
}  # fmt: skip
HOST_ONLY_DOMAINS = {"ai.onnx.ml"}
ONLY_FOR_TYPES = {"GroupQueryAttention": ("float16", "bfloat16"), "MatMulInteger": ("int8",)}  # of the first input

# ONNX Runtime's own operators whose memory has been measured, and standard ones whose memory has not
MEASURED = {
    "Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax", "FusedMatMul", "MatMulNBits", "RotaryEmbedding",
    "EmbedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
}  # fmt: skip
UNMEASURED = {"LSTM", "GRU", "RNN", "Loop", "Scan", "Attention", "Einsum"}
