"""Playing new episodes in a simulator, and finding what speaks against a result from them."""
