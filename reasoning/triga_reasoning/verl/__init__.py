"""Reading verl's launch scripts, and turning their settings into a recipe."""
