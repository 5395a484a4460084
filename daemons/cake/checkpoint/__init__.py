"""Finding a model's files and describing what is in them."""
