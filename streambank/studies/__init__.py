"""Study files: their schema, and running or submitting them."""
