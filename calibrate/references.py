"""The reference models, as far as they can be described without torch. `calibrate.models` builds them."""

from typing import NamedTuple


class Reference(NamedTuple):
    features: int | None = None
    image: tuple[int, int] | None = None
    sequence: int | None = None

    def input_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, 3, *self.image) if self.image else (batch, self.features or self.sequence or 1)


REFERENCES = {
    "mlp": Reference(features=1024),
    "plain-cnn": Reference(image=(160, 160)),
    "residual-cnn": Reference(image=(224, 224)),
    "depthwise-cnn": Reference(image=(192, 192)),
    "unet": Reference(image=(128, 192)),
    "encoder": Reference(sequence=256),
    "decoder": Reference(sequence=256),
}
# For `calibrate check`. No fit may see these.
HELD_OUT = {
    "resnet50": Reference(image=(224, 224)),
    "vgg11": Reference(image=(224, 224)),
    "regnet": Reference(image=(224, 224)),
    "vit": Reference(image=(224, 224)),
    "gpt": Reference(sequence=512),
    "lstm": Reference(sequence=128),
}
JOBS = REFERENCES | HELD_OUT
