"""An example of a new kind of model: a small cross-encoder, which shares no name with Despina's own."""
