"""A Hugging Face model: which one is meant, loading it, and the parts of it that we touch."""
