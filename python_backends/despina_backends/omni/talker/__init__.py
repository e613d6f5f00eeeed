"""An omni model's talker: a decoder that reads the thinker's reply while it is written, and writes a codec's codes."""

SPEAKER_IDS_FILE = "speakers.json"
"""Beside the talker's graph."""
PREDICTOR_CONTEXT = 64
"""A frame's codes must fit."""
