"""Export hot paths in standard operators, compile them with TensorRT, and run them with their buffers on a device."""
