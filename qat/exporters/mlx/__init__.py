"""Folders that mlx-lm opens. Writing one needs no MLX, which a training machine seldom has."""
