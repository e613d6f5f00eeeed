"""Tool parsers and the reasoning parser: they split a reply into reasoning, answer and tool calls as it streams.

Each format is described once, in `formats`. From that comes a machine of `grammar.states`, which drives both the
parser and the grammar.
"""
