"""Reading files into typed columns, and telling which rows make an episode."""
