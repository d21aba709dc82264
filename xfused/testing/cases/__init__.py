"""A module per op family. References here share no code with the ops that they check."""
