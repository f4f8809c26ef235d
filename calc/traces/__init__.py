"""What one job asks of the card, in order. It knows no model."""
