"""Reading safetensors, pickles and GGUF files, without torch."""
