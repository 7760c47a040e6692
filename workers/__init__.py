"""The model runner and the executors. Gets token ids and spans, never text templates."""
