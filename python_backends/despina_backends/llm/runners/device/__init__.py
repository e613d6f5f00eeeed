"""Run a decoder on a GPU: a KV cache of fixed size, a few shapes of batch, and sampling that stays on the device.

All but `loading` and `exported` need only torch and transformers, so that a bare machine can check them.
"""
