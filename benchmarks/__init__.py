"""cake beside llama.cpp, on the same cores and the same weights. Run it with `make bench`."""
