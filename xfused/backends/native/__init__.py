"""What the CPU and CUDA backends share: the library loader, and a planner for each op."""
