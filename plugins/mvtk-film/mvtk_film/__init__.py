"""FiLM fusion and the focal loss."""
