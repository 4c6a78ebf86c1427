"""The stages that a sample passes: through `fn` into chunks, then packing, then the joining of small chunks."""
