"""What a model is: a package for each kind of file or object that describes one."""
