"""`calibrate check`: jobs that no fit has seen, predicted and then run."""
