"""GGUF files, served as if they were the checkpoints that they were converted from.

`source` finds a model's files. `folder` turns their metadata into a checkpoint's folder, once, with a `manifest` in
place of the weights. `layout` says how each of transformers' tensors is made from the file's.
"""
