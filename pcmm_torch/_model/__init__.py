"""A model apart from its framework: the draft, selecting, rounding, accuracy and the report."""
