"""What each annotation allows, and how its values are stored."""
