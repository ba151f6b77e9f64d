"""What is claimed, the record of it, the rules that withhold it, and its wording."""
