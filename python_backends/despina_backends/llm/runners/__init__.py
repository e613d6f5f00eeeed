"""Model runners: each takes a step's chunks, writes their keys and values to its KV cache, and returns their logits.

`graph_runner` is the CPU's, on ONNX Runtime. `device/` is the GPU's. `torch_runner` takes the models that neither can,
and gives each to `slot_runner` or `state_runner`.
"""
