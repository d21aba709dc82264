"""A module per op family. The loader imports them all."""
