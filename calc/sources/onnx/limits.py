"""How much a file may ask of the host. Each limit is well above what real models need."""

MOST_NODES = 500_000  # with functions inlined; an 80-layer decoder has some 20,000
DEEPEST_NESTING = 30  # of subgraphs and function calls
HIGHEST_RANK = 32
MOST_ELEMENTS = 2**63 - 1  # frameworks count a tensor's elements in 64 bits
MOST_ITEMS = 10_000  # in an ONNX sequence

# Values are kept and computed only for tensors that could be part of the arithmetic on shapes.
MOST_FOLDED_INTEGERS = 1024
MOST_FOLDED_FLOATS = 64
MOST_FOLDED_BYTES = 32 << 20  # in all, of the values that are longer than a shape
LARGEST_READ_TENSOR = 16 * MOST_FOLDED_INTEGERS  # bytes; a stored integer takes ten at most
