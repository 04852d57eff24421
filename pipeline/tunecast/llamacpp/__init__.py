"""The pinned llama.cpp toolchain, and the GGUF format."""
