"""Linear regression whose noise changes."""
