"""Selection and removal of channels, ranks and weights."""
