"""Changing the weights of a model: quantizing them, and converting their layout."""
