"""Files of bare tokens, and blocks of tokens from any format that keeps them end to end."""
