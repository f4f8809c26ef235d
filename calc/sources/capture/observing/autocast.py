"""CUDA's autocast lists (aten/src/ATen/autocast_mode.h). The meta device has none of its own."""

import torch

HALF_OPERATORS = frozenset(
    """convolution _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm gru rnn_tanh rnn_relu scaled_dot_product_attention""".split()  # noqa: SIM905
)
FLOAT_OPERATORS = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss cosine_embedding_loss
    nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
    pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa roi_align roi_pool deform_conv2d nms""".split()  # noqa: SIM905
)
# These write float32 without a copy of their input, unless the call names a type.
FLOAT_RESULTS = frozenset(
    {"prod", "softmax", "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum", "norm"}
)
WIDEST_OPERATORS = frozenset(
    {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "tensordot", "scatter_add"}
)
ALL = HALF_OPERATORS | FLOAT_OPERATORS | FLOAT_RESULTS | WIDEST_OPERATORS


def operand_type(name: str, half: torch.dtype, types: list[torch.dtype]) -> torch.dtype | None:
    """What autocast casts an operator's floating-point operands to."""
    if name in HALF_OPERATORS:
        return half
    if name in FLOAT_OPERATORS or (name in WIDEST_OPERATORS and torch.float32 in types):
        return torch.float32
    return None
