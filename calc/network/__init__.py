"""The layers that a framework runs, with their weights, blocks and shapes. It knows no file format."""
