"""What a study shows at its end."""
