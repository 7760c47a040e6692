"""Making stores of activations, and the jobs that read them."""
