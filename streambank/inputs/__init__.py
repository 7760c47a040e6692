"""From the user's rows to token ids, spans and labels."""
