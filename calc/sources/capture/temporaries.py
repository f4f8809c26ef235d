"""Kernels that take temporaries as large as their input, which the meta device does not show."""

SCANS = ("cumsum", "cumprod")  # they first copy an input of another type to the result's, as under autocast
# These write every element's loss first: how many temporaries, and whether the scalar keeps the memory of one more.
ELEMENTWISE_LOSSES = {
    "mse_loss": (1, True),
    "smooth_l1_loss": (1, True),
    "binary_cross_entropy": (0, True),
    "huber_loss": (1, False),
}
