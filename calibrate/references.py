"""The reference models, as far as they can be described without torch. `calibrate.models` builds them."""

from typing import NamedTuple


class Reference(NamedTuple):
    name: str
    features: int | None = None
    image: tuple[int, int] | None = None
    sequence: int | None = None

    def input_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, 3, *self.image) if self.image else (batch, self.features or self.sequence or 1)


REFERENCES = {
    reference.name: reference
    for reference in (
        Reference("mlp", features=1024),
        Reference("plain-cnn", image=(160, 160)),
        Reference("residual-cnn", image=(224, 224)),
        Reference("depthwise-cnn", image=(192, 192)),
        Reference("unet", image=(128, 192)),
        Reference("encoder", sequence=256),
        Reference("decoder", sequence=256),
    )
}
# For `calibrate check`. No fit may see these.
HELD_OUT = {
    reference.name: reference
    for reference in (
        Reference("resnet50", image=(224, 224)),
        Reference("vgg11", image=(224, 224)),
        Reference("regnet", image=(224, 224)),
        Reference("vit", image=(224, 224)),
        Reference("gpt", sequence=512),
        Reference("lstm", sequence=128),
    )
}
JOBS = REFERENCES | HELD_OUT
