"""The llama.cpp backend, on the low-level C API of llama-cpp-python."""
