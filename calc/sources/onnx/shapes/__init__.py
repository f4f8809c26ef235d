"""Shape inference: give every tensor of a `Program` a shape and a type, from the shapes of its inputs."""
