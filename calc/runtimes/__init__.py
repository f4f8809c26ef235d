"""What a program does with a model. Each has a package here, a class from `interface`, and a line in `registry`."""
