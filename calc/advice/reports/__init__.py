"""Results as people read them: sentences, blocks for the terminal, Markdown, and the command to paste."""
