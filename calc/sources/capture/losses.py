"""Losses whose kernels write every element's loss before they reduce it."""

# How many temporaries of the input's size each takes, and whether its scalar result keeps the memory of one more.
ELEMENTWISE_LOSSES = {
    "mse_loss": (1, True),
    "smooth_l1_loss": (1, True),
    "binary_cross_entropy": (0, True),
    "huber_loss": (1, False),
}
