"""Element types and their sizes."""

from typing import NamedTuple

Shape = tuple[int, ...]


class DType(NamedTuple):
    name: str
    bits: int
    floating: bool = False

    def bytes_for(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8

    def __str__(self) -> str:
        return self.name


FLOAT64 = DType("float64", 64, floating=True)
FLOAT32 = DType("float32", 32, floating=True)
FLOAT16 = DType("float16", 16, floating=True)
BFLOAT16 = DType("bfloat16", 16, floating=True)
INT64 = DType("int64", 64)
INT32 = DType("int32", 32)
INT8 = DType("int8", 8)
UINT8 = DType("uint8", 8)
INT4 = DType("int4", 4)
BOOL = DType("bool", 8)

FLOAT_TYPES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}
