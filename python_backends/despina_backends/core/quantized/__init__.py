"""What a quantized safetensors checkpoint holds, as far as its config.json and its headers tell."""
