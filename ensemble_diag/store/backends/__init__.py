"""Where logits are kept: in memory, in a folder or in a single file."""
