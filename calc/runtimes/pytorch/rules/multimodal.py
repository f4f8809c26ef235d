"""What the vision towers of transformers' language models need, beside the decoder's own layers."""

from calc.core.dtypes import BOOL
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.attention import attend
from calc.runtimes.pytorch.rules.decoder import joined, probabilities_of
from calc.runtimes.pytorch.rules.linear import matmul, project
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Tensor


@rule("PatchEmbedding")
def patch_embedding(call: Call, pixels: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return project(pixels, aten.reshape(kernel, (kernel.shape[0], pixels.shape[-1])), bias)


@rule("PoolPatches")
def pool_patches(call: Call, x: Tensor) -> Tensor:
    """They are copied into the layout of an image first, which backward keeps."""
    image = aten.clone(x)
    return record(image.new_result(call.shape), [image], saved=[image])


@rule("EncoderAttention")
def encoder_attention(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if call.attribute("eager"):
        return joined(matmul(probabilities_of(query, key, None, None, softcap=False), value))
    return joined(attend(query, key, value, None, drops=False, causal=False))


@rule("MaskedScatter")
def masked_scatter(call: Call, embeddings: Tensor, *features: Tensor) -> Tensor:
    """The image's tokens take their places in the text. Further results of the tower are only held."""
    learnt = [each for each in features if each.shape == features[0].shape]
    return record(embeddings.result_like(), [embeddings, *learnt], saved=[embeddings.new_result(call.shape[:2], BOOL)])
