"""Between a robot and a network: resizing frames, tokenising instructions and scaling actions."""
