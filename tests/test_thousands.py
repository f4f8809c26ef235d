"""A comma among digits is read as it was meant, or is called ambiguous, in every field."""

import pytest

import calc
from calc.cli.inputs import values_from
from calc.core.units import GIB, MIB
from calc.graph import mlp


def read(field, text):
    match field:
        case "widths":
            return tuple(map(int, mlp(text).name.removeprefix("MLP ").split("-")))
        case "shape":
            return calc.Scenario(shapes={"x": text}).shapes["x"]
        case "sweep":
            return tuple(map(int, values_from("batch", text.split())))
        case "image sweep":
            return tuple(calc.Scenario(image=each).image for each in values_from("image", text.split()))
    return getattr(calc.Scenario(**{field: text}), field)


@pytest.mark.parametrize(
    ("field", "text", "meant"),
    [
        ("batch", "1,024", 1024),
        ("image", "1,024", (1024, 1024)),
        ("image", "1,080 × 1,920", (1080, 1920)),
        ("image", "720x1,280", (720, 1280)),
        ("image", "(1,080, 1,920)", (1080, 1920)),
        ("image", "720 1,280", (720, 1280)),
        ("image", "48,320", (48, 320)),
        ("image", "1080,1920", (1080, 1920)),
        ("image", "1x280", (1, 280)),
        ("shape", "1,024", (1024,)),
        ("shape", "8x1,024x50,257", (8, 1024, 50257)),
        ("shape", "[2, 16,000]", (2, 16000)),
        ("shape", "1,128", (1, 128)),
        ("shape", "1,3,224,224", (1, 3, 224, 224)),
        ("shape", "1,0,64", (1, 0, 64)),
        ("widths", "784,256,128,10", (784, 256, 128, 10)),
        ("widths", "128,256,512", (128, 256, 512)),
        ("widths", "784,256,128, 10", (784, 256, 128, 10)),
        ("widths", "784, 256,64, 10", (784, 256, 64, 10)),
        ("widths", "784, 4,096, 16,384, 10", (784, 4096, 16384, 10)),
        ("widths", "768-50,257", (768, 50257)),
        ("sweep", "512 1,024", (512, 1024)),
        ("sweep", "1,024", (1024,)),
        ("sweep", "512, 1,500, 8,192, 32,768", (512, 1500, 8192, 32768)),
        ("sweep", "1,024..4,096", (1024, 2048, 4096)),
        ("sweep", "1,000..4,000+1,500", (1000, 2500, 4000)),
        ("sweep", "32..64,100", (32, 64, 100)),
        ("sweep", "128,256,512", (128, 256, 512)),
        ("sweep", "64,128", (64, 128)),
        ("sweep", "8,16 32,64", (8, 16, 32, 64)),
        ("image sweep", "224x224,448x448 720x1,280", ((224, 224), (448, 448), (720, 1280))),
        ("image sweep", "512 1,024", ((512, 512), (1024, 1024))),
        ("budget", "8,192 MiB", 8 * GIB),
        ("budget", "7,500 GB", 7680 * MIB),
        ("budget", "1.500 GB", 1536 * MIB),
    ],
)
def test_it_is_read_as_meant(field, text, meant):
    assert read(field, text) == meant


@pytest.mark.parametrize(
    ("field", "text", "remedy"),
    [
        ("image", "1,280", "1280 for a square, or 1x280"),
        ("image", "16,384", "16384 for a square"),
        ("image", "1\N{NARROW NO-BREAK SPACE}280", "1280 for a square"),
        ("image", "1 024", "like 1024"),
        ("image", "1,080,1,920", "like 1024"),
        ("shape", "1,3,1,024", "like 1024"),
        ("widths", "784, 256,128, 10", "256128 for one number, or 256, 128 for several"),
        ("widths", "784,1,024,10", "like 1024"),
        ("sweep", "8,192", "8192 for one number, or 8, 192"),
        ("sweep", "512,1,024", "like 1024"),
        ("sweep", "32 64,128", "64128 for one number"),
        ("budget", "1,024 GiB", "1024 or as 1.0240"),
        ("occupied", "8.192 MiB", "8192 or as 8.1920"),
    ],
)
def test_or_is_called_ambiguous_with_a_way_to_write_it(field, text, remedy):
    with pytest.raises(calc.Error, match=f"ambiguous.*{remedy}"):
        read(field, text)


def test_two_sides_joined_by_their_own_separator_are_no_square():
    with pytest.raises(calc.Error, match="height by width"):
        read("image", "1,024,768")


@pytest.mark.parametrize("number", [1000, 1024, 1280, 1536, 4097, 12_345, 50_257, 131_072, 2**20])
def test_a_number_as_we_print_it_is_never_misread(number):
    for field, form in (("image", "{}x{}"), ("shape", "{}x{}"), ("widths", "{}, {}"), ("sweep", "{} {}")):
        try:
            assert read(field, form.format(512, f"{number:,}")) == (512, number)
        except calc.Error as error:
            assert "ambiguous" in str(error)
