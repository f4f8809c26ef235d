"""What to change: `changes` lists the remedies, `options` says how far each goes, and `ranking` tries them."""
