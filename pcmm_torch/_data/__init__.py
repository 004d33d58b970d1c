"""Users' data files: CSV, .npy, .npz and images in, and CSV out. Nothing here imports torch."""
