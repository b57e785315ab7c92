"""One small expression graph (`node`), and one module for each thing done with it."""
