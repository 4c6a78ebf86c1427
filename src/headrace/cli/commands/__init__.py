"""The subcommands, and what they run."""
