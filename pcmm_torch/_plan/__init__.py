"""Integer weights, compiled to additions, and the layers' shapes in which they are applied."""
