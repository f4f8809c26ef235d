// cuDNN's RNNs. Their reserve space is large and unpublished, so a zero would mislead: they fail unless
// DRYCUDA_RNN_SPACE plants it. The reserve is then that many times one layer's output, and the workspace half of that.
#include "machine.h"

namespace {
constexpr int kNotSupported = 3000, kLstm = 2, kGru = 3, kHalf = 2, kBfloat16 = 9, kTraining = 1;
using P = void*;

struct Rnn {
  size_t gates, directions, element_bytes, inputs, hidden, layers;
  size_t width(size_t pseudo_layer) const { return pseudo_layer < directions ? inputs : directions * hidden; }
  size_t elements_before(size_t pseudo_layer) const {
    size_t elements = 0;
    for (size_t i = 0; i < pseudo_layer; i++) elements += gates * hidden * (width(i) + hidden + 2);
    return elements;
  }
};
struct Sequences { size_t steps, batch; };
struct Matrix { int rows, columns; };  // kept in a tensor descriptor
}  // namespace

API int cudnnCreateRNNDescriptor(Rnn** out) { return setting("DRYCUDA_RNN_SPACE", 0) ? (*out = new Rnn, 0) : kNotSupported; }
API int cudnnDestroyRNNDescriptor(Rnn* rnn) { return delete rnn, 0; }
API int cudnnSetRNNDescriptor_v8(Rnn* rnn, int, int cell, int, int bidirectional, int, int type, int, int, int inputs,
                                 int hidden, int, int layers) {
  rnn->gates = cell == kLstm ? 4 : cell == kGru ? 3 : 1, rnn->directions = 1 + bidirectional;
  rnn->element_bytes = type == kHalf || type == kBfloat16 ? 2 : 4;
  return rnn->inputs = inputs, rnn->hidden = hidden, rnn->layers = layers, 0;
}
API int cudnnCreateRNNDataDescriptor(Sequences** out) { return *out = new Sequences, 0; }
API int cudnnDestroyRNNDataDescriptor(Sequences* data) { return delete data, 0; }
API int cudnnSetRNNDataDescriptor(Sequences* data, int, int, int steps, int batch) {
  return data->steps = steps, data->batch = batch, 0;
}
API int cudnnGetRNNTempSpaceSizes(P, Rnn* rnn, int mode, Sequences* x, size_t* workspace, size_t* reserve) {
  const size_t output = x->steps * x->batch * rnn->directions * rnn->hidden * rnn->element_bytes;
  const size_t planted = setting("DRYCUDA_RNN_SPACE", 0) * output;
  if (reserve) *reserve = mode == kTraining ? planted * rnn->layers : 0;
  return *workspace = planted / 2, 0;
}

// The weights lie as PyTorch expects: for each layer and direction, the matrices and then the biases.
API int cudnnGetRNNWeightSpaceSize(P, Rnn* rnn, size_t* out) {
  return *out = rnn->elements_before(rnn->layers * rnn->directions) * rnn->element_bytes, 0;
}
API int cudnnGetRNNWeightParams(P, Rnn* rnn, int layer, size_t, char* weights, int id, Matrix* matrix, char** matrix_at,
                                Matrix* bias, char** bias_at) {
  const size_t gates = rnn->gates, hidden = rnn->hidden, width = rnn->width(layer), start = rnn->elements_before(layer);
  const size_t columns_before = size_t(id) < gates ? id * width : gates * width + (id - gates) * hidden;
  if (matrix) *matrix = {int(hidden), int(size_t(id) < gates ? width : hidden)};
  if (matrix_at) *matrix_at = weights + (start + hidden * columns_before) * rnn->element_bytes;
  if (bias) *bias = {int(hidden), 1};
  if (bias_at) *bias_at = weights + (start + hidden * (gates * (width + hidden) + id)) * rnn->element_bytes;
  return 0;
}
API int cudnnGetTensorNdDescriptor(Matrix* matrix, int, int*, int* rank, int* extents) {
  return *rank = 3, extents[0] = 1, extents[1] = matrix->rows, extents[2] = matrix->columns, 0;
}

API int cudnnCreateDropoutDescriptor(P* out) { return *out = out, 0; }
API int cudnnDropoutGetStatesSize(P, size_t* out) { return *out = 1024, 0; }
SUCCEEDS(cudnnDestroyDropoutDescriptor) SUCCEEDS(cudnnSetDropoutDescriptor) SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnRNNForward) SUCCEEDS(cudnnRNNBackwardData_v8) SUCCEEDS(cudnnRNNBackwardWeights_v8)
