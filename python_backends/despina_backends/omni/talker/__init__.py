"""An omni model's talker: a decoder that reads the thinker's reply while it is written, and writes a codec's codes."""
