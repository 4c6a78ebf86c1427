"""What a job reads: its inputs, how they are told apart from others, and where they may not lie."""
