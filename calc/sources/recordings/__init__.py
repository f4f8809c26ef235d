"""What a program really asked of the card: a script's dry run, or a memory snapshot."""
