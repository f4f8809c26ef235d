"""CUDA's autocast (ATen/autocast_mode.h), for dry runs and captures. The meta device has none of its own."""

import torch

_REGISTERED = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
OVERLOADS = {name for name in _REGISTERED if name.startswith("aten::") and "cudnn" not in name}
CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}  # it casts these where they reach cuDNN
DETECTION = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")  # torchvision's own autocast
OPERATORS = {*(name.removeprefix("aten::").partition(".")[0] for name in OVERLOADS), *CELLS, *DETECTION}

# Any other of those runs in float32.
_LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm gru rnn_tanh rnn_relu
    scaled_dot_product_attention _scaled_dot_product_flash_attention""".split()  # noqa: SIM905
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()  # noqa: SIM905
# These write float32 without a copy of their input, unless the call names a type.
FLOAT_RESULTS = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum".split()  # noqa: SIM905


def operand_type(operator: str, lower: torch.dtype, types: list[torch.dtype]) -> torch.dtype:
    """What it casts the floating-point operands to."""
    is_lower = operator in _LOWER or (operator in _WIDEST and torch.float32 not in types)
    return lower if is_lower else torch.float32
