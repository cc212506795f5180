"""How a network's outputs become actions and their log-probs. Small policies and published VLAs share this code."""
