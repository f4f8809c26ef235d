"""The fused inference paths of nn.MultiheadAttention and nn.TransformerEncoder, as the calls that they make on CUDA.

Captures use them too. PyTorch's own are single operators, which would hide what they take inside. These mirror
ATen's transformers/transformer.cpp and cuda/attention.cu.
Each returns NotImplemented where PyTorch would take the ordinary path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_ALIGNMENT = 8
_ENCODER_FORWARD = nn.TransformerEncoder.forward


def _attention(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    masks = [each for each in (key_padding_mask, attn_mask) if each is not None]
    plain = self.bias_k is None and not self.add_zero_attn and not any(each.is_floating_point() for each in masks)
    if not (plain and query is key is value and _is_fusable(self, query)):
        return NotImplemented
    return _fused_attention(self, query, attn_mask, key_padding_mask, need_weights, average_attn_weights)


def _encoder_layer(
    self: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Any:
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in self.modules())
    if hooked or not (self.activation_relu_or_gelu and _is_fusable(self.self_attn, src)):
        return NotImplemented
    activate = torch.relu_ if self.activation_relu_or_gelu == 1 else torch.ops.aten.gelu_
    x = self.norm1(src) if self.norm_first else src
    x = _fused_attention(self.self_attn, x, src_mask, src_key_padding_mask)[0].add_(src)
    x = residual = x if self.norm_first else self.norm1(x)
    x = self.norm2(x) if self.norm_first else x
    x = functional.linear(activate(self.linear1(x)), self.linear2.weight, self.linear2.bias).add_(residual)
    return x if self.norm_first else self.norm2(x)


def _encoder(self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    """Padding becomes a nested copy of the input, which needs no mask. It is counted at full length."""
    nests = self.use_nested_tensor and mask is None and src_key_padding_mask is not None
    if not (nests and _is_fusable(self.layers[0].self_attn, src)):
        return NotImplemented
    return _ENCODER_FORWARD(self, src.clone())


def _is_fusable(attention: Any, x: Tensor) -> bool:
    suits = attention.batch_first and attention.in_proj_bias is not None and not attention.num_heads % 2
    wanted = not attention.training and torch.backends.mha.get_fastpath_enabled()
    return bool(suits and wanted and x.ndim == 3 and not torch.is_autocast_enabled())


def _fused_attention(
    self: Any,
    x: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    need_weights: bool = False,
    averages: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """With a mask it holds every score, which the ordinary path does not."""
    mask, mask_type = self.merge_masks(mask, padding, x)
    heads = functional.linear(x, self.in_proj_weight, self.in_proj_bias).view(*x.shape[:2], 3, self.num_heads, -1)
    heads = heads.permute(2, 0, 3, 1, 4)
    if mask is None and not need_weights and not self.head_dim % _HEAD_ALIGNMENT:
        output, weights = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2]), None
    else:
        heads = heads.contiguous()
        weights = (heads[0] @ heads[1].mT).mul_(self.head_dim**-0.5)
        if mask is None:  # a softmax in place
            weights.div_(weights.sub_(weights.amax(-1, keepdim=True)).exp_().sum(-1, keepdim=True))
        else:
            weights = torch._masked_softmax(weights, mask.bool(), 3, mask_type)
        output = heads[0].copy_(weights @ heads[2])
        weights = weights if need_weights else None
    output = functional.linear(output.transpose(1, 2).flatten(2), self.out_proj.weight, self.out_proj.bias)
    return output, weights.mean(1) if weights is not None and averages else weights


def _or_ordinary(fast: Callable[..., Any], ordinary: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*arguments: Any, **keywords: Any) -> Any:
        result = fast(*arguments, **keywords)
        return ordinary(*arguments, **keywords) if result is NotImplemented else result

    return forward


FORWARDS = {
    kind: _or_ordinary(fast, kind.forward)
    for kind, fast in (
        (nn.MultiheadAttention, _attention),
        (nn.TransformerEncoderLayer, _encoder_layer),
        (nn.TransformerEncoder, _encoder),
    )
}
